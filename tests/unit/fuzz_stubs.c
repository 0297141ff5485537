// SPDX-License-Identifier: GPL-2.0
/* Build stubs for any address and any site that the scanner may report, and run them. */
#include "fuzz.h"
#include "run_stubs.h"

#define REGION_SIZE	(16 * MIB)

static bool is_in_rel32_range(u64 source_va, u64 target_va)
{
	return target_va - source_va + 2 * GIB < 4 * GIB;
}

/*
 * Returns an address in the unused range under PML4[511] that does not overlap the test's
 * stacks.
 */
static u64 read_area_address(struct input *input)
{
	return ENTRY_AREA + read_input(input, 3) * PAGE;
}

static void fuzz_entry(struct input *input)
{
	enum epti_stub_kind kind = EPTI_STUB_SYSCALL + read_input(input, 1) % 3;
	u64 address = read_input(input, 8);
	u64 handler = address + (s64)(read_input(input, 5) << 24) / (1 << 24);
	u64 area = read_area_address(input), rsp0 = KERNEL_STACK + read_input(input, 2);
	u8 code[EPTI_ENTRY_STUB_SIZE];
	struct epti_stub stub;
	bool is_built;

	if (kind == EPTI_STUB_SYSCALL)
		area = (address & -PAGE) + AREA_ALIAS - STUBS;

	is_built = epti_build_entry(&stub, code, address, kind, handler, area);
	CHECK_EQ(is_built, is_in_rel32_range(address + stub.swapped_offset, handler));

	if (!is_built)
		CHECK_EQ(stub.kind, EPTI_STUB_NONE);
	else if (handler - address >= sizeof(code))
		run_entry(kind, address, handler, area, rsp0);
}

static void fuzz_exit(struct input *input)
{
	struct epti_site site = { 0 };
	u64 address = read_input(input, 8), area = read_area_address(input);
	u16 cs = read_input(input, 2), ss = read_input(input, 2);
	struct cpu initial_cpu;
	int reg;

	site.address = read_input(input, 8);
	site.kind = read_input(input, 1) % (EPTI_SYSEXIT + 1);
	site.verw = read_input(input, 1) & 1;
	site.verw_selector = read_input(input, 2);
	if (site.kind == EPTI_IRETQ) {
		site.frame_offset = read_input(input, 2) % PAGE;
		site.loaded = read_input(input, 2) & ~BIT(RSP);
		for (reg = 0; reg < EPTI_NR_REGS; reg++)
			site.load_offset[reg] = read_input(input, 2) % PAGE;
	}

	initial_cpu = make_cpu_at_site(&site, area, cs, ss);
	CHECK_EQ(run_exit(&site, address, &initial_cpu).state == CPU_UD2,
		 site.kind == EPTI_IRETQ && (!(cs & 3) || (ss & (4 | SELECTOR_32BIT)) == 4));
}

static void fuzz_jump(struct input *input)
{
	u64 site_va = read_input(input, 8);
	u64 region_va = (site_va + read_input(input, 5) - 4 * GIB) & -REGION_SIZE;
	u64 page = epti_get_exit_stub_page(region_va, site_va);
	u64 target = page + read_input(input, 1) % EPTI_MAX_SITES * EPTI_EXIT_STUB_SIZE;
	struct cpu cpu = make_cpu(site_va);
	u8 code[EPTI_JUMP_LENGTH];
	bool is_built = epti_build_jump(code, site_va, target);

	CHECK(page - region_va < REGION_SIZE && page % PAGE == 0);
	CHECK_EQ(is_built, is_in_rel32_range(site_va + sizeof(code), target));
	if (!is_built)
		return;

	cpu.stub = code;
	cpu.stub_address = site_va;
	cpu.stub_size = sizeof(code);
	cpu_step(&cpu);
	CHECK_EQ(cpu.rip, target);
	CHECK_EQ(code[EPTI_SWAPGS_LENGTH], PUSH_ES);
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size)
{
	struct input input = { data, size };

	fuzz_entry(&input);
	fuzz_exit(&input);
	fuzz_jump(&input);
	return 0;
}
