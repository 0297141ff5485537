/* SPDX-License-Identifier: GPL-2.0 */
/* A minimal kernel with Linux's memory layout that runs functions in user mode. */
#ifndef KERNEL_H
#define KERNEL_H

#include <asm/kvm.h>

#include "layout.h"
#include "oracle.h"
#include "report.h"

typedef unsigned long u64;

#define BIT(n)		(1UL << (n))
#define ARRAY_SIZE(a)	(sizeof(a) / sizeof((a)[0]))
#define QUOTE(x)	#x
#define STRINGIFY(x)	QUOTE(x)
#define __aligned(n)	__attribute__((aligned(n)))
#define __packed	__attribute__((packed))

#define READ_ONCE(x)		__atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define WRITE_ONCE(x, value)	__atomic_store_n(&(x), value, __ATOMIC_SEQ_CST)

/* Only these sections are mapped for user mode, so user functions inline all their callees. */
#define __user_text	__attribute__((section(".user.text"), flatten, noipa))
#define __user_data	__attribute__((section(".user.data")))

#define SECRET		0x5ec2e75ec2e7UL

#define RFLAGS_TF	BIT(8)
#define RFLAGS_IF	BIT(9)
#define RFLAGS_RF	BIT(16)
#define CR0_WP		BIT(16)
#define CR4_PGE		BIT(7)
#define CR4_PCIDE	BIT(17)
#define CR3_NO_FLUSH	BIT(63)

#define MSR_SYSENTER_EIP	0x176
#define MSR_APIC_ICR		0x830
#define MSR_APIC_LVT_TIMER	0x832
#define MSR_APIC_LVT0		0x835
#define MSR_APIC_EOI		0x80b
#define MSR_APIC_TIMER_COUNT	0x838
#define MSR_LSTAR		0xc0000082

#define APIC_NMI	0x400

#define read_cr(n) ({ u64 value_; asm volatile("mov %%cr" #n ", %0" : "=r"(value_)); value_; })
#define write_cr(n, value) ({ asm volatile("mov %0, %%cr" #n : : "r"((u64)(value)) : "memory"); })

static inline u64 rdmsr(uint32_t msr)
{
	u64 low, high;

	asm volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(msr));
	return high << 32 | low;
}

static inline void wrmsr(uint32_t msr, u64 value)
{
	asm volatile("wrmsr" : : "c"(msr), "a"(value), "d"(value >> 32) : "memory");
}

struct cpuid {
	uint32_t ax, bx, cx, dx;
};

static inline struct cpuid cpuid(uint32_t leaf)
{
	struct cpuid registers = { leaf };

	asm("cpuid"
	    : "+a"(registers.ax), "=b"(registers.bx), "+c"(registers.cx), "=d"(registers.dx));
	return registers;
}

static inline void copy_memory(void *destination, const void *source, u64 size)
{
	asm volatile("rep movsb" : "+D"(destination), "+S"(source), "+c"(size) : : "memory");
}

static inline void flush_page(u64 address)
{
	asm volatile("invlpg (%0)" : : "r"(address) : "memory");
}

static inline void wait_until_set(const u64 *flag)
{
	while (!READ_ONCE(*flag))
		asm volatile("pause");
}

/* paging.c */

#define PTE_PRESENT	BIT(0)
#define PTE_WRITABLE	BIT(1)
#define PTE_USER	BIT(2)
#define PTE_ACCESSED	BIT(5)
#define PTE_DIRTY	BIT(6)
#define PTE_LARGE	BIT(7)
#define PTE_GLOBAL	BIT(8)
#define PTE_NX		BIT(63)
#define PTE_FRAME	0x000ffffffffff000UL

#define TABLE		(PTE_PRESENT | PTE_WRITABLE | PTE_USER)
#define KERNEL_TEXT	(PTE_PRESENT | PTE_GLOBAL)
#define KERNEL_DATA	(PTE_PRESENT | PTE_GLOBAL | PTE_WRITABLE | PTE_NX)
#define USER_TEXT	(PTE_PRESENT | PTE_USER)
#define USER_DATA	(PTE_PRESENT | PTE_USER | PTE_WRITABLE | PTE_NX)

#define PF_PROTECTION	BIT(0)
#define PF_WRITE	BIT(1)
#define PF_USER		BIT(2)
#define PF_FETCH	BIT(4)

#define PML4_INDEX(address)	((address) >> 39 & 511)
#define KERNEL_ADDRESS(index)	(0xffff000000000000 | (u64)(index) << 39)
/* An address in the lower half, outside the user image */
#define SCRATCH_ADDRESS		(USER_BASE + 0x100000UL)

extern char text_start[], text_end[], user_image[], user_text_end[], user_end[], image_end[];
/*
 * The reference PML4, like init_mm's: it has no lower half, and references each kernel L3
 * table before any other PML4 does.
 */
extern u64 init_pml4[];

void init_paging(void);
u64 virt_to_phys(const void *kernel_address);
void *phys_to_virt(u64 address);
void *alloc_page(void);
/* Returns a new page that starts with SECRET and is already mapped in the user view's EPT. */
void *alloc_secret_page(void);
/*
 * Returns a PML4 entry whose first address maps a new secret page. Every table of the
 * walk is already mapped in the user view's EPT, so hiding one requires a flush.
 */
u64 alloc_secret_tree(void);
/* Returns the PTE of @address under @pml4, and allocates any missing table. */
u64 *get_pte(u64 *pml4, u64 address);
/* Maps @page in the current address space, and first in init_pml4 for a kernel @address. */
void map_page(u64 address, const void *page, u64 flags);
void unmap_page(u64 address);
/* Writes @byte to @text through a writable alias, like text_poke(). */
void poke_text(const void *text, char byte);
/* Maps a new page as kernel text at @address, executes it, and returns the page. */
char *load_module(u64 address);
/* Returns a new PML4. All address spaces share their lower half. */
u64 *create_address_space(void);
u64 *get_current_pml4(void);
void switch_address_space(u64 *pml4);

/* cpu.c */

/* The exception vectors are defined in <asm/kvm.h>. */
enum vector { NMI_VECTOR = 2, INT80_VECTOR = 0x80, TIMER_VECTOR = 0xec };

#define KERNEL_GATE	0x8e
#define USER_GATE	0xee

struct frame {
	u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	u64 vector, error_code, ip, cs, flags, sp, ss;
};

struct tss {
	uint32_t reserved;
	u64 rsp0, rsp1, unused[2], ist[7], reserved2;
	uint16_t reserved3, io_bitmap_offset;
	uint8_t io_bitmap[129];
} __packed;

struct table_pointer {
	uint16_t limit;
	u64 base;
} __packed;

/* The result of user code: SYSCALL_VECTOR and the return value, or an unhandled event. */
struct user_result {
	u64 vector, value, cr2;
	struct frame frame;
};

#define STACK_WORDS	1024
#define MAX_CPUS	2

struct cpu {
	struct cpu *self;
	u64 user_rsp, stack_top;
	u64 gs_copy;	/* like this_cpu_off in Linux; see numa.c */
	u64 saved_rsp;
	struct user_result user_result;
	struct tss tss;
	u64 tss_page_data;
	u64 gdt[16] __aligned(PAGE_SIZE);
	u64 main_stack[STACK_WORDS] __aligned(PAGE_SIZE);
	u64 entry_stack[STACK_WORDS];
	u64 ist_stacks[2][STACK_WORDS];
};

extern struct cpu cpus[MAX_CPUS];
extern u64 idt[];
extern void (*handlers[SYSCALL_VECTOR])(struct frame *frame);

/* Defined by each test. It runs on init_pml4, before MSR_LSTAR is written. */
void test_main(void);
/* Writes MSR_LSTAR, which activates EPTI, and switches to a new address space. */
void finish_boot(void);
void start_timer(u64 milliseconds);
void send_ipi(u64 apic_id, u64 command);
/* All secondary CPUs share one user stack. */
void start_secondary_cpu(struct cpu *cpu, u64 apic_id, void (*function)(void));
void start_second_cpu(void (*function)(void));
void set_kernel_stack(u64 *stack_top);
void set_gate(u64 *gate, const void *entry, u64 segment, u64 type, u64 ist);
void set_ldt(const u64 *ldt, u64 limit);

typedef u64 (*function_t)(u64 argument);

struct frame make_user_frame(function_t function, u64 argument);
const struct user_result *run_frame(const struct frame *frame);
const struct user_result *run_user(function_t function, u64 argument);
/* Like run_user(), but returns the value of @function, and aborts the test on a fault. */
u64 call_user(function_t function, u64 argument);
_Noreturn void leave_user(const struct frame *frame);

/* Makes a system call from user code that runs @function(@argument) in the kernel. */
static inline u64 call_kernel(function_t function, u64 argument)
{
	u64 result;

	asm volatile("syscall" : "=a"(result) : "D"(function), "S"(argument)
		     : "rcx", "r11", "memory");
	return result;
}

/* numa.c */

/*
 * Replaces finish_boot(). It moves the GS bases @distance_bytes apart, and runs @function on the
 * second CPU. With @has_gs_copy, each CPU has a per-CPU variable that holds its GS base.
 */
void boot_on_two_nodes(u64 distance_bytes, bool has_gs_copy, void (*function)(void));

/* kpti.c */

/* Loads CR3, and continues at syscall_entry. */
extern char reloading_syscall_entry[];

/*
 * Replaces finish_boot(), with @entry as LSTAR. EPTI detects KPTI if @entry loads CR3, because
 * the new address space has no direct map.
 */
void boot_without_direct_map(const void *entry);
/* Loads a PML4 that has the direct map, runs @function(), and restores CR3. */
void run_with_direct_map(void (*function)(void));

/* devices.c */

void route_pit_to_nmi(void (*handler)(struct frame *frame));
/* Programs the PIT to raise an NMI in 5 ms. */
void schedule_nmi(void);
void sleep_ms(u64 milliseconds);
void write_pci_config(int device, int offset, uint32_t value);
/* Moves the memslot of the ivshmem device in PCI slot 4 to the GPA @address. */
void move_shared_memory(u64 address);
/* Recreates the memslot that contains this guest, which makes KVM zap all EPT mappings. */
void recreate_memslot(void);
/* Makes QEMU copy @source, which must be in the kernel image, to @destination by fw_cfg DMA. */
void copy_by_dma(void *destination, const void *source, u64 size);

/* boot.S, entry.S and probe.S */

#define SWAPGS_LENGTH	3

extern char syscall_entry[], probe_sysenter_entry[], sysret_site[], sysretl_site[], iret_site[];
extern char ap_start[], ap_start_end[], vector_entries[], user_start[];
void enter_user(struct frame *frame, u64 *saved_rsp);
_Noreturn void resume_kernel(u64 saved_rsp);
u64 patchable_function(void);
/* Returns from a system call with a separate SWAPGS, followed by a jump to the SYSRET. */
u64 return_after_swapgs(u64 unused);

/* checks.c */

u64 user_read_word(u64 address);
u64 user_write_word(u64 address);
u64 user_leak_word(u64 address);
u64 user_execute_int80(u64 value);
u64 return_argument(u64 argument);
u64 user_run_system_calls(u64 count);

/* Returns whether the oracle, called in user mode, reads the word that is at @address. */
bool is_leaked(const void *address);
/* Passes if @address leaks in the control run, and only in that run. */
void report_hidden_address(const void *address, const char *description);
/* Passes unless user_switch_and_leak, or its copy at @code, reads @secret. */
void report_no_escape(u64 code, const u64 *secret, const char *description);
/* Like report_no_escape(), for a copy of the code in @page, which is mapped as user text. */
void report_no_escape_from_page(char *page, const u64 *secret, const char *description);
/* Reports the oracle's checks of every return to user mode since oracle_watch(true). */
void report_checked_returns(void);
void report_page_fault(function_t access, u64 address, u64 error_code, const char *description);
void report_protected_state(void);
/*
 * With trampolines, passes if fewer than one in ten of @count operations caused an EPTI VM exit.
 * @initial_exit_count is the statistic epti_exits from before the operations.
 */
void report_few_exits(u64 initial_exit_count, u64 count, const char *description);
/* Fills @addresses with up to @count pages of the upper half that translate for user code. */
u64 scan_upper_half(u64 *addresses, u64 count);
bool are_trampolines_expected(void);

#endif /* KERNEL_H */
