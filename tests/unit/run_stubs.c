// SPDX-License-Identifier: GPL-2.0
#include "run_stubs.h"

#define KERNEL_GS	0xffff888007a00000ULL
#define USER_GS		0x7f0000001000ULL
#define TSS_RSP0	0xfffffe0000003004ULL

#define MAX_INSTRUCTIONS	100

/* The address of a field of struct epti_entry_area, in the entry area at @area. */
#define AREA_FIELD(area, field) \
	((area) + offsetof(struct epti_entry_area, field) - offsetof(struct epti_entry_area, rax))

static struct epti_entry_area read_entry_area(const struct cpu *cpu)
{
	u64 words[sizeof(struct epti_entry_area) / sizeof(u64)];
	struct epti_entry_area area;

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		words[i] = cpu_read_word(cpu, AREA_FIELD(cpu->area, stack) + i * sizeof(u64));
	return *(struct epti_entry_area *)memcpy(&area, words, sizeof(area));
}

/* Every process can read the entry area, so each written word must be zero or permitted. */
static void check_entry_area_is_clear(const struct cpu *cpu, const u64 *permitted_values,
				      size_t count)
{
	for (unsigned int i = 0; i < cpu->nr_stores; i++) {
		u64 address = cpu->stores[i].address, value = cpu_read_word(cpu, address);
		bool is_permitted = !value || address >= AREA_FIELD(cpu->area, rsp);

		for (size_t j = 0; j < count; j++)
			is_permitted |= value == permitted_values[j];
		CHECK(address / PAGE != cpu->area / PAGE || is_permitted);
	}
}

static bool is_exit_stub(const struct epti_stub *stub)
{
	return stub->kind == EPTI_STUB_SYSRET || stub->kind == EPTI_STUB_IRET;
}

/* Check the register recovery that unwind.c relies on, except for @ignored_regs. */
static void check_recovery(const struct cpu *cpu, const struct epti_stub *stub,
			   const struct cpu *initial_cpu, u16 ignored_regs)
{
	u64 offset = cpu->rip - cpu->stub_address, reg[EPTI_NR_REGS];
	bool swapped = is_exit_stub(stub) && offset >= stub->swapped_offset;
	struct epti_stub_regs regs = { cpu->reg[RAX], cpu->reg[RCX], cpu->reg[RSP], cpu->reg[R11] };
	struct epti_entry_area area = read_entry_area(cpu);
	int i;

	epti_recover_regs(stub, offset, &area, &regs);
	memcpy(reg, cpu->reg, sizeof(reg));
	reg[RAX] = regs.rax;
	reg[RCX] = regs.rcx;
	reg[RSP] = regs.rsp;
	reg[R11] = regs.r11;

	/* The interrupt frame is in the entry area before stub->moved_offset, then at RSP. */
	if (stub->kind == EPTI_STUB_INTERRUPT || stub->kind == EPTI_STUB_FAULT) {
		u64 frame = offset < stub->moved_offset ? initial_cpu->reg[RSP] : regs.rsp;

		for (u64 word = 0; word < initial_cpu->area - initial_cpu->reg[RSP];
		     word += sizeof(u64))
			CHECK_EQ(cpu_read_word(cpu, frame + word),
				 cpu_read_word(initial_cpu, initial_cpu->reg[RSP] + word));
		CHECK(offset < stub->moved_offset || frame / PAGE != cpu->area / PAGE);
	}

	for (i = 0; i < EPTI_NR_REGS; i++) {
		if (!(ignored_regs & BIT(i)))
			CHECK_EQ(reg[i], initial_cpu->reg[i]);
	}
	CHECK_EQ(swapped ? cpu->other_gs_base : cpu->gs_base, initial_cpu->gs_base);
}

static void run_stub(struct cpu *cpu, const struct epti_stub *stub, u16 ignored_regs)
{
	bool at_first_store = false, at_saved = false, at_swapped = !is_exit_stub(stub);
	const struct cpu initial_cpu = *cpu;

	while (cpu->state == CPU_RUNNING && cpu->rip - cpu->stub_address < cpu->stub_size) {
		u64 offset = cpu->rip - cpu->stub_address;

		at_first_store |= offset == stub->first_store_offset;
		at_saved |= offset == stub->saved_offset;
		at_swapped |= offset == stub->swapped_offset;

		check_recovery(cpu, stub, &initial_cpu, ignored_regs);
		CHECK(cpu->instruction_count < MAX_INSTRUCTIONS);
		cpu_step(cpu);
	}
	CHECK(cpu->state == CPU_UD2 || (at_first_store && at_saved && at_swapped));
}

/* Allocates the stub on the heap, so that ASan detects an out-of-bounds write. */
static u8 *attach_stub(struct cpu *cpu, u64 address, size_t size)
{
	u8 *code = malloc(size);

	cpu->stub = code;
	cpu->stub_size = size;
	cpu->stub_address = address;
	cpu->rip = address;
	return code;
}

struct cpu run_entry(enum epti_stub_kind kind, u64 address, u64 handler, u64 area, u64 rsp0)
{
	u64 frame_size = kind == EPTI_STUB_SYSCALL ?
		0 : 8 * (FRAME_WORDS + (kind == EPTI_STUB_FAULT));
	struct cpu cpu = make_cpu(address), initial_cpu;
	u8 *code = attach_stub(&cpu, address, EPTI_ENTRY_STUB_SIZE);
	struct epti_stub stub;
	u64 i;

	CHECK(epti_build_entry(&stub, code, address, kind, handler, area));
	CHECK_EQ(stub.kind, kind);
	CHECK_EQ(stub.guest_rip, handler);

	cpu.view = EPTI_EPTP_USER;
	cpu.area = area;
	cpu.gs_base = USER_GS;
	cpu.other_gs_base = KERNEL_GS;
	cpu_write_word(&cpu, AREA_FIELD(area, rsp0), TSS_RSP0);
	cpu_write_word(&cpu, TSS_RSP0, rsp0);
	if (frame_size)
		cpu.reg[RSP] = area - frame_size;
	for (i = 0; i < frame_size; i += 8)
		cpu_write_word(&cpu, cpu.reg[RSP] + i, cpu_read_word(&cpu, cpu.reg[RSP] + i));

	initial_cpu = cpu;
	run_stub(&cpu, &stub, frame_size ? BIT(RSP) : 0);
	free(code);

	CHECK_EQ(cpu.state, CPU_RUNNING);
	CHECK_EQ(cpu.rip, handler);
	CHECK_EQ(cpu.view, EPTI_EPTP_KERNEL);
	CHECK_EQ(cpu.gs_base, USER_GS);
	CHECK(frame_size || !cpu.flags_written);
	check_entry_area_is_clear(&cpu, NULL, 0);

	for (i = 0; i < frame_size; i += 8)
		CHECK_EQ(cpu_read_word(&cpu, cpu.reg[RSP] + i),
			 cpu_read_word(&initial_cpu, initial_cpu.reg[RSP] + i));
	if (frame_size)
		initial_cpu.reg[RSP] = (rsp0 & ~15ULL) - frame_size;
	for (i = 0; i < EPTI_NR_REGS; i++)
		CHECK_EQ(cpu.reg[i], initial_cpu.reg[i]);
	return cpu;
}

struct cpu make_cpu_at_site(const struct epti_site *site, u64 area, u16 cs, u16 ss)
{
	struct cpu cpu = make_cpu(site->address);

	cpu.area = area;
	cpu.gs_base = KERNEL_GS;
	cpu.other_gs_base = USER_GS;
	cpu.reg[RSP] = KERNEL_STACK;
	cpu_write_word(&cpu, AREA_FIELD(area, self), area);
	cpu_write_word(&cpu, KERNEL_STACK + site->frame_offset + 8 * FRAME_CS, cs);
	cpu_write_word(&cpu, KERNEL_STACK + site->frame_offset + 8 * FRAME_SS, ss);
	return cpu;
}

static void check_return(const struct cpu *cpu, const struct epti_site *site,
			 const struct cpu *initial_cpu)
{
	static const enum cpu_state expected_states[] = {
		[EPTI_SYSRETQ] = CPU_SYSRETQ,
		[EPTI_SYSRETL] = CPU_SYSRETL,
		[EPTI_IRETQ] = CPU_IRETQ,
		[EPTI_SYSEXIT] = CPU_SYSEXIT,
	};
	u64 rsp = initial_cpu->reg[RSP];
	unsigned int i;

	CHECK_EQ(cpu->state, expected_states[site->kind]);
	CHECK_EQ(cpu->view, EPTI_EPTP_USER);
	CHECK_EQ(cpu->gs_base, USER_GS);
	CHECK_EQ(cpu->other_gs_base, KERNEL_GS);
	CHECK_EQ(cpu->buffers_clear, site->verw);
	CHECK(!site->verw || cpu->verw_selector == site->verw_selector);

	for (i = 0; i < EPTI_NR_REGS; i++) {
		if (site->loaded & BIT(i))
			CHECK_EQ(cpu->reg[i],
				 cpu_read_word(initial_cpu, rsp + site->load_offset[i]));
		else if (i != RSP || site->kind != EPTI_IRETQ)
			CHECK_EQ(cpu->reg[i], initial_cpu->reg[i]);
	}
	for (i = 0; site->kind == EPTI_IRETQ && i < FRAME_WORDS; i++)
		CHECK_EQ(cpu->frame[i],
			 cpu_read_word(initial_cpu, rsp + site->frame_offset + 8 * i));

	/* IRET reads its frame from the entry area, and SYSRET's flags stay there. */
	if (site->kind == EPTI_IRETQ)
		check_entry_area_is_clear(cpu, cpu->frame, FRAME_WORDS);
	else
		check_entry_area_is_clear(cpu, &cpu->reg[R11], 1);

	/* A rollback repeats the tail, which requires an unmodified stack. */
	for (i = initial_cpu->nr_stores; i < cpu->nr_stores; i++)
		CHECK_EQ(cpu->stores[i].address / PAGE, cpu->area / PAGE);
}

struct cpu run_exit(const struct epti_site *site, u64 address, const struct cpu *initial_cpu)
{
	struct cpu cpu = *initial_cpu;
	u8 *code = attach_stub(&cpu, address, EPTI_EXIT_STUB_SIZE);
	struct epti_stub stub;

	CHECK(epti_build_exit(&stub, code, address, site, initial_cpu->area - KERNEL_GS));
	CHECK_EQ(stub.kind, site->kind == EPTI_IRETQ ? EPTI_STUB_IRET : EPTI_STUB_SYSRET);
	CHECK_EQ(stub.guest_rip, site->address);

	run_stub(&cpu, &stub, site->loaded);
	free(code);

	if (cpu.state == CPU_UD2)
		CHECK_EQ(cpu.view, EPTI_EPTP_KERNEL);
	else
		check_return(&cpu, site, initial_cpu);
	return cpu;
}

static bool site_has_page(const struct epti_site *site, u64 address)
{
	unsigned int i;

	for (i = 0; i < site->nr_pages; i++) {
		if (site->pages[i] == address - address % PAGE)
			return true;
	}
	return false;
}

static void run_tail(struct cpu *cpu, const struct epti_site *site)
{
	while (cpu->state == CPU_RUNNING) {
		CHECK(cpu->instruction_count < MAX_INSTRUCTIONS);
		CHECK(site_has_page(site, cpu->rip));
		cpu_step(cpu);
		CHECK(cpu->state != CPU_UNKNOWN_INSTRUCTION);
		CHECK(site_has_page(site, cpu->instruction_end - 1));
	}
}

/* Runs the stub that adds a VERW to @site, and then the rest of the guest's tail. */
static struct cpu run_clearing_exit(const struct epti_site *site)
{
	struct cpu cpu = make_cpu_at_site(site, ENTRY_AREA, USER_CS, USER_SS);
	u8 *code = attach_stub(&cpu, STUBS, EPTI_EXIT_STUB_SIZE);
	struct epti_stub stub;

	CHECK(epti_build_clearing_exit(&stub, code, STUBS, site));
	while (cpu.state == CPU_RUNNING && cpu.rip - STUBS < cpu.stub_size) {
		CHECK_EQ(cpu.gs_base == USER_GS, cpu.rip - STUBS >= stub.swapped_offset);
		cpu_step(&cpu);
	}
	free(code);

	cpu.stub = NULL;
	cpu.stub_size = 0;
	run_tail(&cpu, site);
	CHECK(cpu.ran_verw);
	return cpu;
}

static void check_same_return(const struct cpu *cpu, const struct cpu *expected_cpu)
{
	CHECK_EQ(cpu->state, expected_cpu->state);
	CHECK_EQ(cpu->gs_base, expected_cpu->gs_base);
	CHECK(!memcmp(cpu->reg, expected_cpu->reg, sizeof(cpu->reg)));
	CHECK(!memcmp(cpu->frame, expected_cpu->frame, sizeof(cpu->frame)));
}

void check_stub_matches_tail(const struct epti_site *site)
{
	struct cpu tail_cpu = make_cpu_at_site(site, ENTRY_AREA, USER_CS, USER_SS);
	struct cpu stub_cpu = run_exit(site, STUBS, &tail_cpu);

	run_tail(&tail_cpu, site);
	check_same_return(&stub_cpu, &tail_cpu);
	CHECK_EQ(stub_cpu.ran_verw, tail_cpu.ran_verw);
	CHECK_EQ(stub_cpu.verw_selector, tail_cpu.verw_selector);

	if (!site->verw && site->resume_address) {
		stub_cpu = run_clearing_exit(site);
		check_same_return(&stub_cpu, &tail_cpu);
	}
}
