/* SPDX-License-Identifier: GPL-2.0 */
/*
 * An interpreter for EPTI's stubs and for tails (the guest's code from a SWAPGS to the
 * return to user mode), so that tests can compare their effects.  It has its own decoder,
 * and implements only the instructions that stubs and tails use.
 */
#ifndef UNIT_CPU_H
#define UNIT_CPU_H

#include "guest.h"
#include "stubs.h"

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 };
enum { FRAME_RIP, FRAME_CS, FRAME_RFLAGS, FRAME_RSP, FRAME_SS, FRAME_WORDS };

enum cpu_state {
	CPU_RUNNING,
	CPU_UD2,
	CPU_UNKNOWN_INSTRUCTION,
	CPU_SYSRETQ,
	CPU_SYSRETL,
	CPU_IRETQ,
	CPU_SYSEXIT,
};

#define CPU_MAX_STORES	48

/* LAR reports a 32-bit segment for a selector with this bit, and a 16-bit one otherwise. */
#define SELECTOR_32BIT	0x10

struct cpu {
	enum cpu_state state;
	u64 reg[EPTI_NR_REGS], rip, gs_base, other_gs_base;
	bool zero_flag, flags_written, interrupts_enabled;
	unsigned int view, instruction_count;

	/* The end address of the last instruction, and the frame that IRETQ popped. */
	u64 instruction_end;
	u64 frame[FRAME_WORDS];

	/* Whether VERW has run since the last access to the stack or the entry area. */
	bool buffers_clear;
	bool ran_verw;
	u16 verw_selector;

	/* The user view maps only the stub and the entry area's page. */
	const u8 *stub;
	u64 stub_address, stub_size, area;

	/* Memory is a log of 64-bit stores.  An unwritten word reads as a hash of its address. */
	unsigned int nr_stores;
	struct {
		u64 address, value;
	} stores[CPU_MAX_STORES];
};

/* Returns a CPU at @rip in the kernel view, with a different value in each register. */
struct cpu make_cpu(u64 rip);

u64 cpu_read_word(const struct cpu *cpu, u64 address);
void cpu_write_word(struct cpu *cpu, u64 address, u64 value);
void cpu_step(struct cpu *cpu);

#endif
