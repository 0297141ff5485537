/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Helpers that build a stub and interpret it.  Each checks the final state, and that
 * epti_recover_regs() recovers the guest's registers at every instruction.  Each returns
 * the final CPU state.
 */
#ifndef UNIT_RUN_STUBS_H
#define UNIT_RUN_STUBS_H

#include "cpu.h"

#define STUBS		0xffffffff40000000ULL
#define ENTRY_AREA	(0xffffff8020000000ULL + EPTI_AREA_OFFSET)
#define AREA_ALIAS	(STUBS - GIB + EPTI_AREA_OFFSET)
#define KERNEL_STACK	0xffffc90000013f00ULL

/* An opcode that is invalid in 64-bit mode. */
#define PUSH_ES		0x06

#define KERNEL_CS	0x10
#define USER_CS		0x33
#define USER_SS		0x2b
#define LDT_SS16	0x0f
#define LDT_SS32	(LDT_SS16 | SELECTOR_32BIT)

struct cpu run_entry(enum epti_stub_kind kind, u64 address, u64 handler, u64 area, u64 rsp0);

/* Returns a CPU with RIP at @site, and with @cs and @ss in the IRET frame. */
struct cpu make_cpu_at_site(const struct epti_site *site, u64 area, u16 cs, u16 ss);
struct cpu run_exit(const struct epti_site *site, u64 address, const struct cpu *initial_cpu);

/* Interprets the guest's code at @site and each kind of stub for it, and compares the results. */
void check_stub_matches_tail(const struct epti_site *site);

#endif
