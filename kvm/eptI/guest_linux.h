/* SPDX-License-Identifier: GPL-2.0 */
/*
 * EPTI's assumptions about a Linux guest's address space.  The patterns of its code are in
 * the parsers: exit sites in scan.c, and KPTI in kpti.c.  A guest whose code does not
 * match the patterns stays on the trap path.
 */
#ifndef __KVM_EPTI_GUEST_LINUX_H
#define __KVM_EPTI_GUEST_LINUX_H

#include "walk.h"

#define EPTI_LINUX_IMAGE_BASE		0xffffffff80000000ULL

/* Old programs call this page, and the kernel emulates each call in its #PF handler. */
#define EPTI_LINUX_VSYSCALL_PAGE	0xffffffffff600000ULL

/*
 * The guest kernel reaches the window through entries that Linux leaves unused
 * in the L3 table under PML4[511].  Entry 509 maps the stubs, within a rel32 jump
 * of kernel text.  Entry 508 maps an alias of each entry area, within a rel32
 * operand of the stubs.  The hole below entry 444 maps the entry areas; see
 * areas.c.
 */
#define EPTI_LINUX_HOLE_ENTRIES		444
#define EPTI_LINUX_ALIAS_ENTRY		508
#define EPTI_LINUX_CODE_ENTRY		509

#define EPTI_L3_ENTRY_SIZE		BIT_ULL(30)
#define EPTI_TOP_L3_ADDRESS(index)	(0xffffff8000000000ULL + (index) * EPTI_L3_ENTRY_SIZE)
#define EPTI_LINUX_HOLE_MIDDLE \
	(EPTI_TOP_L3_ADDRESS(EPTI_LINUX_HOLE_ENTRIES / 2) + EPTI_L3_ENTRY_SIZE / 2)

static inline bool epti_linux_is_in_hole(u64 va)
{
	return va >= EPTI_TOP_L3_ADDRESS(0) && va < EPTI_TOP_L3_ADDRESS(EPTI_LINUX_HOLE_ENTRIES);
}

static inline bool epti_linux_is_in_cpu_entry_area(u64 va)
{
	return va >> 40 == 0xfffffe;
}

/* Under KPTI, a process's top-level table is one page above the kernel's copy of it. */
static inline u64 epti_linux_get_kernel_cr3(u64 user_cr3)
{
	return user_cr3 & ~EPTI_PAGE_SIZE;
}

static inline u64 epti_linux_get_user_cr3(u64 kernel_cr3)
{
	return kernel_cr3 | EPTI_PAGE_SIZE;
}

/*
 * The kernel's data descriptor follows its code descriptor.  VERW is fastest with the data
 * descriptor.
 */
static inline u16 epti_linux_get_data_selector(u16 kernel_cs)
{
	return kernel_cs + 8;
}

u64 epti_linux_get_image_offset(const struct epti_addr_space *space, u64 entry_point);
bool epti_linux_is_module_page(u64 image_offset, u64 va, const struct epti_walk *walk);
bool epti_linux_find_ref_pml4(const struct epti_addr_space *space, u64 *gfn);
bool epti_linux_is_gs_copy(const struct epti_addr_space *space, u64 gs, s32 offset);
bool epti_linux_find_gs_copy(const struct epti_addr_space *space, u64 entry_point, u64 gs,
			     s32 *offset);

#endif
