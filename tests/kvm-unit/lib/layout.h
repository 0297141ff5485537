/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Addresses and selectors, as in Linux. Assembly files and linker scripts also include
 * this file.
 */
#ifndef LAYOUT_H
#define LAYOUT_H

#define PAGE_SIZE	4096

#define LOAD_ADDRESS	0x400000
#define HEAP_START	0x800000
#define RAM_END		0x2000000
#define AP_START_PAGE	0x8000

#define USER_BASE	0x100000	/* within rel32 of the kernel */
#define DIRECT_MAP	0xffff888000000000
#define VMALLOC_BASE	0xffffc90000000000
#define KERNEL_MAP	0xffffffff80000000
#define MODULE_BASE	0xffffffffc0000000
#define VSYSCALL_PAGE	0xffffffffff600000

#define KERNEL32_CS	0x08
#define KERNEL_CS	0x10
#define KERNEL_DS	0x18
#define USER32_CS	0x23
#define USER_DS		0x2b
#define USER_CS		0x33
#define TSS_SELECTOR	0x40
#define LDT_SELECTOR	0x50
#define TEST_SELECTOR	0x60	/* two GDT entries for tests */
#define RING_1_CS	0x70

/* Offsets in struct cpu */
#define CPU_USER_RSP	8
#define CPU_STACK_TOP	16
#define CPU_GS_COPY	24

#define VECTOR_ENTRY_SIZE 16
/* The SYSENTER entry builds an interrupt frame, and dispatches it with this vector. */
#define SYSENTER_VECTOR	0x81
#define SYSCALL_VECTOR	256

#define MSR_EFER	0xc0000080
#define MSR_GS_BASE	0xc0000101

#endif /* LAYOUT_H */
