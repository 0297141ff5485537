// SPDX-License-Identifier: GPL-2.0
/* Classification and redirection of gate descriptors. */
#include <linux/kernel.h>
#include <asm/trapnr.h>

#include "gates.h"

#define FIRST_INTERRUPT	32

/* The largest offset that a selector can address, regardless of the table's limit. */
#define MAX_LIMIT	0xffff

/**
 * epti_gate_can_have_stub() - Check whether an IDT gate can have a stub
 * @vector: the interrupt vector
 * @gate: the gate descriptor
 *
 * A stub requires disabled interrupts and the RSP0 stack.  Of the exceptions with an
 * error code only #PF is frequent, and an exit stub's IRET can raise the other exceptions.
 *
 * Context: No lock is required.
 * Return: %true if @gate can have a stub.
 */
bool epti_gate_can_have_stub(unsigned int vector, const gate_desc *gate)
{
	if (!gate->bits.p || gate->bits.type != GATE_INTERRUPT || gate->bits.ist)
		return false;
	if (vector == X86_TRAP_PF)
		return !gate->bits.dpl;
	return vector >= FIRST_INTERRUPT || vector == X86_TRAP_DE || vector == X86_TRAP_BP ||
	       vector == X86_TRAP_OF || vector == X86_TRAP_BR || vector == X86_TRAP_NM ||
	       vector == X86_TRAP_MF || vector == X86_TRAP_XF;
}

/**
 * epti_add_gate_handlers() - Add the handlers in an IDT to a scan
 * @scan: the scan of the entry code
 * @gates: a copy of the IDT
 * @count: the number of @gates
 * @all_gates: whether to add the handlers that cannot have a stub too
 *
 * Context: No lock is required.
 */
void epti_add_gate_handlers(struct epti_scan *scan, const gate_desc *gates, unsigned int count,
			    bool all_gates)
{
	unsigned int vector;

	for (vector = 0; vector < count; vector++) {
		if (all_gates ? gates[vector].bits.p :
				epti_gate_can_have_stub(vector, &gates[vector]))
			epti_scan_add(scan, gate_offset(&gates[vector]));
	}
}

/**
 * epti_redirect_gate() - Redirect a gate to a new stub, or else to the trap path
 * @stub: receives the stub's description
 * @code: receives the machine code
 * @address: the guest-virtual address at which @code will run
 * @vector: the interrupt vector
 * @gate: the gate descriptor
 * @kernel_cs: the code selector of SYSCALL
 *
 * A stub must run in ring 0, which only @kernel_cs is known to select.
 *
 * Context: No lock is required.
 */
void epti_redirect_gate(struct epti_stub *stub, u8 *code, u64 address, unsigned int vector,
			gate_desc *gate, u16 kernel_cs)
{
	enum epti_stub_kind kind = vector == X86_TRAP_PF ? EPTI_STUB_FAULT : EPTI_STUB_INTERRUPT;
	bool has_stub = gate->segment == kernel_cs && epti_gate_can_have_stub(vector, gate) &&
			epti_build_entry(stub, code, address, kind, gate_offset(gate), 0);

	gate->bits.ist = has_stub ? EPTI_AREA_IST : EPTI_TRAP_IST;
	gate->offset_low = address;
	gate->offset_middle = address >> 16;
	gate->offset_high = address >> 32;
}

/**
 * epti_table_has_call_gate() - Search a GDT or an LDT for a call gate
 * @space: the guest address space
 * @base: the table's address
 * @limit: the table's limit
 *
 * The upper half of a system descriptor has type 0, so every 8 bytes can be read as one
 * descriptor.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if the table has a present call gate.
 */
bool epti_table_has_call_gate(const struct epti_addr_space *space, u64 base, u32 limit)
{
	size_t size = (size_t)min_t(u32, limit, MAX_LIMIT) + 1, offset, chunk_size, length, i;
	struct desc_struct batch[32];

	for (offset = 0; offset < size; offset += chunk_size) {
		/*
		 * End each batch at a page boundary, so that an absent page does not
		 * prevent the read of the next page.
		 */
		chunk_size =
			round_up(sizeof(batch) - (base + offset) % sizeof(batch), sizeof(*batch));
		length = epti_read_virtual(space, base + offset, batch,
					   min(chunk_size, size - offset));
		for (i = 0; i < length / sizeof(*batch); i++) {
			if (batch[i].p && !batch[i].s && batch[i].type == GATE_CALL)
				return true;
		}
	}
	return false;
}
