/* SPDX-License-Identifier: GPL-2.0 */
/* Assembly routines for the tests */
#ifndef SNIPPETS_H
#define SNIPPETS_H

/*
 * Kernel entry points that are not reachable from the IDT. gate_entry returns its RSP
 * in RAX, and sysenter_entry increments EAX.
 */
extern const char gate_entry[], sysenter_entry[];

/* The handler of an interrupt gate, which returns its RSP in RAX. */
extern const char interrupt_entry[];

/* 32-bit code: two INT 0x80 and a UD2 */
extern const char user_compat_code[];

/* Switches to the kernel view, then acts as user_leak_word(). It is position-independent. */
extern const char user_switch_and_leak[], user_switch_and_leak_end[];

/*
 * Enables 32-bit paging with the page directory at the physical address @directory_gpa,
 * then returns to long mode. The function's page must also be identity-mapped.
 */
void run_with_32_bit_paging(unsigned long directory_gpa);

/* Labels in the assembly of individual guests */
extern const char kpti_syscall_entry[], flag_testing_entry[];
extern char calling_syscall_entry[], unknown_syscall_entry[], wake_entry[];
extern const char page_fault_entry[], shared_user_start[], own_user_start[];

#endif /* SNIPPETS_H */
