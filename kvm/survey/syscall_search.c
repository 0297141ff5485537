// SPDX-License-Identifier: GPL-2.0
/*
 * QEMU's monitor does not show LSTAR, so the SYSCALL handler is searched near the interrupt
 * handlers.  SYSCALL switches no stack.  Its handler is therefore the only code that follows
 * SWAPGS with a store of RSP to per-CPU memory, before it uses the stack.
 */
#include <string.h>
#include <linux/kernel.h>
#include <asm/trapnr.h>

#include "guest_linux.h"
#include "insn_reader.h"
#include "syscall_search.h"

/* The pages that are searched on each side of a handler. */
#define NEARBY_PAGES		4
/* From 4.14 to 4.19, Linux maps an alias of its handler within this many pages after the GDT. */
#define ENTRY_AREA_PAGES	8
/* The instructions after the SWAPGS that are decoded.  KAISER switches CR3 before the store. */
#define INSN_BUDGET		16

#define DEVICE_VECTOR		0x30

#define OP_PUSH			0x50
#define OP_PUSH_IMM32		0x68
#define OP_PUSH_IMM8		0x6a
#define OP_MOV_STORE		0x89
#define OP_PUSHF		0x9c
#define PREFIX_GS		0x65
#define REG_RSP			4

static const u8 swapgs_code[EPTI_SWAPGS_LENGTH] = { 0x0f, 0x01, 0xf8 };

static bool uses_stack(struct insn *insn)
{
	unsigned int opcode = get_opcode(insn);

	return (opcode & ~7) == OP_PUSH || (opcode & ~7) == OP_POP || opcode == OP_PUSH_IMM32 ||
	       opcode == OP_PUSH_IMM8 || opcode == OP_PUSHF || opcode == OP_CALL ||
	       opcode == OP_GROUP5;
}

static bool saves_rsp_per_cpu(struct insn *insn, u64 address)
{
	u8 rex = insn->rex_prefix.value;

	if (get_opcode(insn) != OP_MOV_STORE || !X86_REX_W(rex) || X86_REX_R(rex) ||
	    get_modrm_reg(insn) != REG_RSP || X86_MODRM_MOD(insn->modrm.value) == 3)
		return false;
	return insn->prefixes.bytes[0] == PREFIX_GS ||
	       (insn_rip_relative(insn) && epti_linux_is_in_cpu_entry_area(address));
}

/* Unlike epti_decode_insn(), this accepts a kernel in the lower half or on user pages. */
static bool is_syscall_handler(const struct epti_addr_space *space, u64 swapgs_address)
{
	u64 address = swapgs_address + EPTI_SWAPGS_LENGTH;
	u8 code[EPTI_MAX_INSN_LENGTH];
	struct insn insn;

	for (int i = 0; i < INSN_BUDGET; i++) {
		size_t length = epti_read_virtual(space, address, code, sizeof(code));

		if (insn_decode(&insn, code, length, INSN_MODE_64))
			return false;
		if (saves_rsp_per_cpu(&insn, address))
			return true;

		address += insn.length;
		if (is_jmp(get_opcode(&insn)))
			address += insn.immediate.value;
		else if (uses_stack(&insn) || ends_block(&insn) || get_opcode(&insn) == OP_GROUP7)
			return false;
	}
	return false;
}

static void search_pages(const struct epti_addr_space *space, u64 address, unsigned int page_count,
			 struct candidates *candidates)
{
	/* A SWAPGS may cross into the next page. */
	u8 code[EPTI_PAGE_SIZE + EPTI_SWAPGS_LENGTH - 1];
	struct epti_walk walk;

	address = round_down(address, EPTI_PAGE_SIZE);
	for (; page_count--; address += EPTI_PAGE_SIZE) {
		size_t length;

		if (!epti_walk(space, address, &walk) || !walk.executable)
			continue;

		length = epti_read_virtual(space, address, code, sizeof(code));
		for (size_t offset = 0; offset + sizeof(swapgs_code) <= length; offset++) {
			if (!memcmp(code + offset, swapgs_code, sizeof(swapgs_code)) &&
			    is_syscall_handler(space, address + offset))
				epti_add_unique_address(candidates->addresses, &candidates->count,
							MAX_CANDIDATES, address + offset);
		}
	}
}

/* Add each possible value of LSTAR to the empty @candidates.  @sample must be in long mode. */
void find_syscall_handlers(const struct sample *sample, struct candidates *candidates)
{
	/* Old kernels have their exception handlers in another section than the other entries. */
	static const unsigned int vectors[] = { X86_TRAP_DE, X86_TRAP_PF, DEVICE_VECTOR };
	const struct epti_snapshot *snapshot = &sample->snapshot;

	for (size_t i = 0; i < ARRAY_SIZE(vectors); i++) {
		const gate_desc *gate = &sample->gates[vectors[i]];

		if (vectors[i] < sample->gate_count && gate->bits.p)
			search_pages(&snapshot->space,
				     gate_offset(gate) - NEARBY_PAGES * EPTI_PAGE_SIZE,
				     2 * NEARBY_PAGES + 1, candidates);
	}
	if (epti_linux_is_in_cpu_entry_area(snapshot->gdt_base))
		search_pages(&snapshot->space, snapshot->gdt_base, ENTRY_AREA_PAGES, candidates);
}
