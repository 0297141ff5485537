/* SPDX-License-Identifier: GPL-2.0 */
/* The gates in a guest's IDT, GDT and LDT. */
#ifndef __KVM_EPTI_GATES_H
#define __KVM_EPTI_GATES_H

#include <asm/desc_defs.h>

#include "stubs.h"

/* The stack of each event without a stub.  Delivery on it exits with the event intact. */
#define EPTI_TRAP_IST	1
/* The entry area's stack.  It is not RSP0, which a call gate would use without a VM exit. */
#define EPTI_AREA_IST	2

bool epti_gate_can_have_stub(unsigned int vector, const gate_desc *gate);
void epti_add_gate_handlers(struct epti_scan *scan, const gate_desc *gates, unsigned int count,
			    bool all_gates);
void epti_redirect_gate(struct epti_stub *stub, u8 *code, u64 address, unsigned int vector,
			gate_desc *gate, u16 kernel_cs);
bool epti_table_has_call_gate(const struct epti_addr_space *space, u64 base, u32 limit);

#endif
