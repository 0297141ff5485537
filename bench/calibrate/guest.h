/* SPDX-License-Identifier: GPL-2.0 */
/* The interface between the guest's code and the program that runs it. */
#ifndef GUEST_H
#define GUEST_H

/* The guest's code is one page, which is mapped for the kernel and again for user mode. */
#define CODE_ADDRESS		0x0000
#define USER_CODE_ADDRESS	0x1000

/* All pages of this virtual range map one frame of zeros. */
#define ALIAS_ADDRESS		0x2000000
#define ALIAS_PAGE_COUNT	8192

#define EXIT_PORT		0xf4
#define CODE_SELECTOR		0x08
#define DATA_SELECTOR		0x10

/* The number of dependent instructions in an iteration of add_loop and multiply_loop. */
#define CHAIN_LENGTH		256
/* The instructions in an iteration of mixed_loop: groups of eight, and two for the loop. */
#define MIXED_GROUP_COUNT	32
#define MIXED_LOOP_LENGTH	(8 * MIXED_GROUP_COUNT + 2)

/* The first batch fills the caches and the TLB. An interrupt rarely delays all the others. */
#define BATCH_COUNT		4

#ifndef __ASSEMBLER__
extern const char guest_start[], guest_end[], guest_gdt[], guest_gdt_end[];

/*
 * The guest's entry point. It runs BATCH_COUNT batches of the loop at R8, each of R9
 * iterations, and writes to EXIT_PORT with the TSC ticks of the fastest batch in R15. RSI
 * and RDI are the loop's operands.
 */
extern const char time_loop[];

extern const char empty_loop[], add_loop[], multiply_loop[], vmfunc_loop[], cr3_loop[];
extern const char syscall_loop[], syscall_entry[], verw_loop[], invlpg_loop[], wrmsr_loop[];
extern const char mixed_loop[], load_loop[];
#endif

#endif /* GUEST_H */
