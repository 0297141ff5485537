/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A 32-bit multiboot kernel without KPTI, which EPTI reports as `exposed (guest-32bit)`.
 *
 * A writable supervisor page of 4 MiB maps the whole kernel at KERNEL_BASE. The only process loops
 * forever in user mode with interrupts disabled. It counts its iterations in EBX, and writes a dot
 * to the first serial port at the start and after every ITERATIONS_PER_DOT iterations.
 */
#define MULTIBOOT_MAGIC    0x1badb002

#define KERNEL_BASE        0xc0000000
#define USER_BASE          0x08000000
#define PAGE_SIZE          4096
#define DIRECTORY_OFFSET(address) ((address) >> 22 << 2)

/* Present, writable, accessed, dirty, large */
#define KERNEL_LARGE_PAGE  0xe3
/* Present, user, accessed */
#define USER_PAGE          0x25
#define CR4_PSE            0x10
/* PG, WP, NE, ET, PE */
#define CR0_PAGING         0x80010031
#define EFLAGS_IOPL3       0x3002

#define KERNEL_CS          0x08
#define KERNEL_DS          0x10
#define USER_CS            0x1b
#define USER_DS            0x23
#define TSS_SELECTOR       0x28
#define TSS_SIZE           104
#define PAGE_FAULT_VECTOR  14

#define SERIAL_PORT        0x3f8
#define ITERATIONS_PER_DOT (1 << 22)

    .text
    .long MULTIBOOT_MAGIC, 0, -MULTIBOOT_MAGIC

    .globl _start
_start:
    /* The descriptor formats split each address, which no relocation can express. */
    mov $KERNEL_BASE + tss, %eax
    mov %ax, tss_descriptor + 2
    shr $16, %eax
    mov %al, tss_descriptor + 4
    mov %ah, tss_descriptor + 7

    mov $KERNEL_BASE + handle_page_fault, %eax
    mov %ax, page_fault_gate
    shr $16, %eax
    mov %ax, page_fault_gate + 6

    /* The identity mapping lasts until the jump to KERNEL_BASE. */
    movl $KERNEL_LARGE_PAGE, page_directory
    movl $KERNEL_LARGE_PAGE, page_directory + DIRECTORY_OFFSET(KERNEL_BASE)
    movl $user_page_table + USER_PAGE, page_directory + DIRECTORY_OFFSET(USER_BASE)
    movl $user_main + USER_PAGE, user_page_table
    mov $CR4_PSE, %eax
    mov %eax, %cr4
    mov $page_directory, %eax
    mov %eax, %cr3
    mov $CR0_PAGING, %eax
    mov %eax, %cr0
    lgdt gdt_register
    lidt idt_register
    ljmp $KERNEL_CS, $KERNEL_BASE + enter_user_mode

enter_user_mode:
    mov $KERNEL_DS, %eax
    mov %eax, %ss
    mov $KERNEL_BASE + stack_top, %esp
    mov $USER_DS, %eax
    mov %eax, %ds
    mov %eax, %es
    mov $TSS_SELECTOR, %eax
    ltr %ax

    movl $0, KERNEL_BASE + page_directory
    mov %cr3, %eax
    mov %eax, %cr3

    push $USER_DS
    push $0
    push $EFLAGS_IOPL3
    push $USER_CS
    push $USER_BASE
    iret

/* No page fault is expected. */
handle_page_fault:
    hlt
    jmp handle_page_fault

    .balign PAGE_SIZE
user_main:
    xor %ebx, %ebx
    mov $SERIAL_PORT, %dx
    mov $'.', %al
1:  out %al, %dx
2:  inc %ebx
    test $ITERATIONS_PER_DOT - 1, %ebx
    jnz 2b
    jmp 1b

    .data
    .balign 8
gdt:
    .quad 0
    .quad 0x00cf9b000000ffff /* KERNEL_CS */
    .quad 0x00cf93000000ffff /* KERNEL_DS */
    .quad 0x00cffb000000ffff /* USER_CS */
    .quad 0x00cff3000000ffff /* USER_DS */
tss_descriptor:
    .quad 0x0000890000000000 + TSS_SIZE - 1
gdt_end:

idt:
    .fill PAGE_FAULT_VECTOR, 8, 0
page_fault_gate:
    .word 0, KERNEL_CS, 0x8e00, 0
    .fill 255 - PAGE_FAULT_VECTOR, 8, 0
idt_end:

tss:
    .long 0, KERNEL_BASE + stack_top, KERNEL_DS
    /* The last field is the I/O permission bitmap's offset. TSS_SIZE means no bitmap. */
    .org tss + TSS_SIZE - 2
    .word TSS_SIZE

gdt_register:
    .word gdt_end - gdt - 1
    .long KERNEL_BASE + gdt
idt_register:
    .word idt_end - idt - 1
    .long KERNEL_BASE + idt

    .bss
    .balign PAGE_SIZE
page_directory:
    .skip PAGE_SIZE
user_page_table:
    .skip PAGE_SIZE
    .skip PAGE_SIZE
stack_top:

    .section .note.GNU-stack, "", @progbits
