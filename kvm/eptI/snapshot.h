/* SPDX-License-Identifier: GPL-2.0 */
/* Checks of a guest, on a snapshot of one vCPU's registers.  This also builds in user space. */
#ifndef __KVM_EPTI_SNAPSHOT_H
#define __KVM_EPTI_SNAPSHOT_H

#include "abi.h"
#include "scan.h"

/* guest.c fills this from a vCPU, and the survey library from QEMU's monitor. */
struct epti_snapshot {
	struct epti_addr_space space;
	bool user_mode;
	/* The vCPU is in VMX operation and kernel mode, where a VM exit may have changed GDTR. */
	bool in_hypervisor;

	u64 syscall_entry;	/* the kernel's own LSTAR, or 0 */
	u64 idt_base, gdt_base, tss_base, ldt_base;
	u32 gdt_limit, ldt_limit;
	bool has_ldt;
};

/*
 * Whether a vCPU with paging, outside SMM, runs an operating system.  Firmware and boot
 * loaders enable paging too, but set up neither system calls nor, in long mode, a TSS in
 * the upper half.  This is a macro so that the VM entry path reads only the registers that
 * it needs.
 */
#define epti_shows_os(user_mode, long_mode, lstar, tss_base)		\
	((user_mode) || ({						\
		u64 __tss_base = (tss_base);				\
									\
		(long_mode) ? (lstar) || __tss_base >> 63 : __tss_base;	\
	}))

enum epti_site_clearing {
	EPTI_SITES_LACK_VERW,	/* the guest may still have a VERW in a function */
	EPTI_SOME_SITES_CLEAR,
	EPTI_ALL_RETURNS_CLEAR,
};

u64 epti_read_page_fault_handler(const struct epti_addr_space *space, u64 idt_base);
u64 epti_snapshot_get_entry_point(const struct epti_snapshot *snapshot);
enum kvm_epti_reason epti_snapshot_check_mode(const struct epti_snapshot *snapshot);
bool epti_snapshot_has_call_gates(const struct epti_snapshot *snapshot);
enum kvm_epti_reason epti_snapshot_check_layout(const struct epti_snapshot *snapshot, u64 *pml4);
struct epti_addr_space epti_get_kernel_space(const struct epti_addr_space *user_space,
					     u64 entry_point);
bool epti_skips_cr3_loads(const struct epti_addr_space *space, u64 entry_point,
			  const struct epti_scan *scan);
enum epti_site_clearing epti_check_site_clearing(const struct epti_scan *scan);

#endif
