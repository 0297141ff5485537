/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The guest of epti-calibrate: position-independent 64-bit code that runs at CPL 0, with
 * no stack, no IDT and interrupts disabled. guest.h describes its interface.
 */
#include "guest.h"

#define GUEST_OFFSET(label)	(label - guest_start)

	.section .rodata
	.globl guest_start, guest_end, guest_gdt, guest_gdt_end, time_loop, syscall_entry
	.balign 64
guest_start:

/* Reads the TSC into RAX, after all earlier instructions and before all later ones. */
.macro read_tsc
	lfence
	rdtsc
	lfence
	shl	$32, %rdx
	or	%rdx, %rax
.endm

time_loop:
	mov	$-1, %r15
	mov	$BATCH_COUNT, %r13d
start_batch:
	mov	%r9, %rbx
	read_tsc
	mov	%rax, %r14
	xor	%eax, %eax
	xor	%edx, %edx
	jmp	*%r8
end_batch:
	read_tsc
	sub	%r14, %rax
	cmp	%r15, %rax
	cmovb	%rax, %r15
	dec	%r13d
	jnz	start_batch
	out	%al, $EXIT_PORT

.macro begin_loop name
	.globl \name
	.balign 64
\name:
.endm

.macro end_loop name
	dec	%rbx
	jnz	\name
	jmp	end_batch
.endm

/*
 * Executes @first with ECX = ESI, and @second with ECX = EDI. All such loops differ from
 * empty_loop only by those two instructions.
 */
.macro define_loop name, first, second
	begin_loop \name
	mov	%esi, %ecx
	\first
	mov	%edi, %ecx
	\second
	end_loop \name
.endm

	define_loop empty_loop
	define_loop vmfunc_loop, vmfunc, vmfunc
	define_loop cr3_loop, "mov %rsi, %cr3", "mov %rdi, %cr3"
	define_loop verw_loop, "verw data_selector(%rip)", "verw data_selector(%rip)"
	define_loop invlpg_loop, "invlpg (%rsi)", "invlpg (%rdi)"
	define_loop wrmsr_loop, wrmsr, wrmsr

/* SYSRET returns to user_syscall, whose SYSCALL continues at syscall_entry. */
	begin_loop syscall_loop
	mov	$USER_CODE_ADDRESS + GUEST_OFFSET(user_syscall), %ecx
	sysretq
syscall_entry:
	mov	%edi, %ecx
	end_loop syscall_loop
user_syscall:
	syscall

.macro define_chain name, instruction
	begin_loop \name
	mov	%esi, %ecx
	.rept CHAIN_LENGTH
	\instruction %ecx, %eax
	.endr
	mov	%edi, %ecx
	end_loop \name
.endm

	define_chain add_loop, add
	define_chain multiply_loop, imul

/* Ordinary instructions: loads, arithmetic, and branches that are and are not taken. */
	begin_loop mixed_loop
	.rept MIXED_GROUP_COUNT
	mov	ALIAS_ADDRESS(%rsi), %edx
	add	%edx, %eax
	test	%edx, %edx
	jnz	1f
	mov	ALIAS_ADDRESS + 8(%rdx), %ecx
	lea	1(%rcx), %edi
	xor	%edi, %eax
	jmp	1f
1:
	.endr
	end_loop mixed_loop

/*
 * Loads from the pages of the alias range that the offset mask in ESI selects. Each address
 * depends on the previous load, so no two page walks overlap. The page index follows
 * 5 * index + 1, which visits every page in an order that has no constant stride.
 */
	begin_loop load_loop
	add	ALIAS_ADDRESS(%rax), %eax
	lea	0x1000(%rax, %rax, 4), %eax
	and	%esi, %eax
	end_loop load_loop

	.balign 64
guest_gdt:
	.quad	0
	.quad	0x00af9b000000ffff
	.quad	0x00cf93000000ffff
guest_gdt_end:
data_selector:
	.word	DATA_SELECTOR

	/* The assembler fails here if the code exceeds its page. */
	.org	guest_start + 0x1000
guest_end:

	.section .note.GNU-stack, "", @progbits
