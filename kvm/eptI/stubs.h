/* SPDX-License-Identifier: GPL-2.0 */
/* The trampolines' code, built from the templates in templates.S. */
#ifndef __KVM_EPTI_STUBS_H
#define __KVM_EPTI_STUBS_H

/*
 * Each vCPU has an entry area: a page that both views map.  Its address is that of its
 * fields, in the middle of the page; the entry stack grows down from there.
 */
#define EPTI_AREA_OFFSET	0x800
#define EPTI_AREA_RAX		0
#define EPTI_AREA_RCX		8
#define EPTI_AREA_RSP		16
#define EPTI_AREA_SELF		24
#define EPTI_AREA_RSP0		32

/*
 * No stub can clear the frame that its own IRET reads.  The stubs of system
 * calls save their two registers over that frame's RIP and RSP.
 */
#define EPTI_AREA_CALL_RAX	(-40)
#define EPTI_AREA_CALL_OTHER	(-16)	/* RCX on entry, R11 on exit */

/* Indexes in the EPTP list. */
#define EPTI_EPTP_KERNEL	0
#define EPTI_EPTP_USER		1

/* Kinds of patch point. */
#define EPTI_PATCH_AREA		0	/* 64 bits: add the entry area's address */
#define EPTI_PATCH_OFFSET	1	/* 32 bits: add an offset from RSP */
#define EPTI_PATCH_TARGET	2	/* 32 bits: an address, relative to RIP */
#define EPTI_PATCH_AREA_ALIAS	3	/* 32 bits: add the alias's address, relative to RIP */
#define EPTI_PATCH_IMMEDIATE	4	/* 32 bits: an immediate operand */

#define EPTI_IRET_FRAME_SIZE	40
#define EPTI_ENTRY_STUB_SIZE	128
#define EPTI_EXIT_STUB_SIZE	256

#ifndef __ASSEMBLY__

#include "scan.h"

#define EPTI_JUMP_LENGTH	5

/* Invalid in 64-bit mode, so it raises #UD, which KVM intercepts. */
#define EPTI_INVALID_OPCODE	0x06

#define EPTI_AREA_STACK_WORDS	6

/* The entry area's address is that of @rax. */
struct epti_entry_area {
	u64 stack[EPTI_AREA_STACK_WORDS];
	u64 rax, rcx;
	u64 rsp;	/* a kernel stack pointer */
	u64 self;	/* this entry area's address */
	u64 rsp0;	/* the address of RSP0 in the guest's TSS */
};

enum epti_stub_kind {
	EPTI_STUB_NONE,
	EPTI_STUB_SYSCALL,	/* and SYSENTER */
	EPTI_STUB_INTERRUPT,
	EPTI_STUB_FAULT,	/* an interrupt with an error code */
	EPTI_STUB_SYSRET,	/* and SYSEXIT */
	EPTI_STUB_IRET,
	EPTI_STUB_CLEARING,	/* adds VERW to an exit, and switches no view */
};

/* The offsets at which a stub changes state, which epti_recover_regs() needs. */
struct epti_stub {
	u64 guest_rip;	/* an entry's handler, or an exit's site */
	u8 kind;
	u8 first_store_offset;	/* the instruction that saves RAX */
	u8 saved_offset;	/* from this offset, all clobbered registers are saved */
	u8 moved_offset;	/* from this offset, the interrupt frame or SYSRET's RCX is final */
	u8 restored_offset;	/* from this offset, RAX and RCX are restored; copies may be zero */
	u8 swapped_offset;	/* from this offset, an exit has executed its SWAPGS */
	u8 resume_offset;	/* of a clearing stub's jump, if an instruction of the guest precedes it */
};

#define EPTI_MAX_GROUPS		14

/*
 * Groups of vCPUs that have separate exit stubs.  The GS bases of a group have the same
 * bits 63:32.
 */
struct epti_groups {
	unsigned int count;
	u32 gs_high[EPTI_MAX_GROUPS];
	s32 gs_copy_offset;	/* offset of a per-CPU copy of the GS base, if @count > 1 */
};

/* The registers that a stub changes. */
struct epti_stub_regs {
	u64 rax, rcx, rsp, r11;
};

bool epti_build_entry(struct epti_stub *stub, u8 *code, u64 address, enum epti_stub_kind kind,
		      u64 handler, u64 area);
bool epti_build_exit(struct epti_stub *stub, u8 *code, u64 address, const struct epti_site *site,
		     u64 area_from_gs);
bool epti_build_clearing_exit(struct epti_stub *stub, u8 *code, u64 address,
			      const struct epti_site *site);
bool epti_build_dispatcher(u8 *code, u64 address, const struct epti_groups *groups,
			   u64 first_stub);
bool epti_build_jump(u8 *code, u64 address, u64 target);
void epti_recover_regs(const struct epti_stub *stub, unsigned int offset,
		       const struct epti_entry_area *area, struct epti_stub_regs *regs);

u64 epti_get_exit_stub_page(u64 region_va, u64 site_va);

#endif
#endif
