/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A minimal hypervisor for testing the emulator. Its guest shares the first 2 MiB,
 * mapped as user pages, through two EPT views that are initially identical.
 */
#ifndef HYPERVISOR_H
#define HYPERVISOR_H

#include "layout.h"
#include "oracle.h"

typedef uint64_t u64;

#define BIT(n)		(1UL << (n))
#define PAGE_SIZE	4096
#define PAGE_ALIGNED	_Alignas(PAGE_SIZE)

#define PTE_PRESENT	BIT(0)
#define PTE_WRITABLE	BIT(1)
#define PTE_USER	BIT(2)
#define PTE_ACCESSED	BIT(5)
#define PTE_DIRTY	BIT(6)
#define PTE_GLOBAL	BIT(8)
#define PTE_KERNEL	(PTE_PRESENT | PTE_WRITABLE | PTE_ACCESSED | PTE_DIRTY)

#define EPT_R		BIT(0)
#define EPT_W		BIT(1)
#define EPT_X		BIT(2)
#define EPT_USER_X	BIT(10)
#define EPT_ALL		(EPT_R | EPT_W | EPT_X | EPT_USER_X)

#define UPPER_HALF_BASE	0xffff800000000000UL
#define CR3_NO_FLUSH	BIT(63)
#define RFLAGS_TF	BIT(8)
#define RFLAGS_IF	BIT(9)
#define RFLAGS_RF	BIT(16)

#define MSR_APIC_BASE	0x1b
#define MSR_APIC_SPURIOUS 0x80f
#define MSR_APIC_SELF_IPI 0x83f
#define MSR_STAR	0xc0000081
#define MSR_LSTAR	0xc0000082
#define MSR_SYSCALL_MASK 0xc0000084

enum vmcs_field {
	VPID = 0x0000, GUEST_ES = 0x0800, HOST_CS = 0x0c02, HOST_TR = 0x0c0c,
	VMFUNC_CONTROLS = 0x2018, EPT_POINTER = 0x201a, EPTP_LIST = 0x2024,
	GUEST_PHYSICAL_ADDRESS = 0x2400, LINK_POINTER = 0x2800,
	PIN_CONTROLS = 0x4000, CPU_CONTROLS = 0x4002, EXCEPTION_BITMAP = 0x4004,
	CR3_TARGET_COUNT = 0x400a, EXIT_CONTROLS = 0x400c,
	ENTRY_CONTROLS = 0x4012, ENTRY_EVENT = 0x4016,
	SECONDARY_CONTROLS = 0x401e, EXIT_REASON = 0x4402, EXIT_EVENT = 0x4404,
	IDT_VECTORING = 0x4408, INSTRUCTION_LENGTH = 0x440c,
	INSTRUCTION_INFO = 0x440e, GUEST_ES_LIMIT = 0x4800,
	GUEST_GDTR_LIMIT = 0x4810, GUEST_IDTR_LIMIT = 0x4812,
	GUEST_ES_RIGHTS = 0x4814, INTERRUPTIBILITY = 0x4824,
	CR3_TARGET0 = 0x6008, QUALIFICATION = 0x6400,
	GUEST_LINEAR_ADDRESS = 0x640a, GUEST_CR0 = 0x6800, GUEST_CR3 = 0x6802,
	GUEST_CR4 = 0x6804, GUEST_GDTR_BASE = 0x6816, GUEST_IDTR_BASE = 0x6818,
	GUEST_RSP = 0x681c, GUEST_RIP = 0x681e, GUEST_RFLAGS = 0x6820,
	HOST_CR0 = 0x6c00, HOST_CR3 = 0x6c02, HOST_CR4 = 0x6c04,
	GUEST_CS = 0x0802, INTERRUPT_STATUS = 0x0810, VIRTUAL_APIC_PAGE = 0x2012,
};

enum exit_reason {
	EXIT_EXCEPTION = 0, EXIT_INTERRUPT = 1, EXIT_VMCALL = 18,
	EXIT_CR_ACCESS = 28, EXIT_MTF = 37, EXIT_GDTR_IDTR = 46,
	EXIT_EPT_VIOLATION = 48, EXIT_PREEMPTION_TIMER = 52, EXIT_VMFUNC = 59,
};

#define EVENT_VALID	BIT(31)
#define EVENT_NMI	(EVENT_VALID | 0x202)

struct regs {
	u64 ax, cx, dx, di, si;
};

extern struct regs regs;
extern u64 gdt[], idt[], guest_stack[], eptps[];
/* The guest's page tables for the first 2 MiB, and for one page at UPPER_HALF_BASE */
extern u64 pml4[], low_l1[], kernel_l3[], kernel_l2[], kernel_l1[];
/* Test pages, initialized to 'A' and 'B' */
extern u64 page_a[], page_b[];

extern const char guest_read[], guest_write[], guest_switch_and_jump[],
	guest_jump[], guest_load_cr3[], guest_invlpg[], guest_int[], guest_ud2[],
	guest_iret[], guest_lidt[], guest_syscall[], guest_sysret[],
	guest_oracle[], guest_nops[], guest_done[], guest_handler[],
	guest_read_and_clear[];

u64 vmcs_read(enum vmcs_field field);
void vmcs_write(enum vmcs_field field, u64 value);
void vmcs_set_bits(enum vmcs_field field, u64 bits);
void wrmsr(uint32_t msr, u64 value);
void flush_view(int view);
void flush_vpid(int vpid);

void ept_map(int view, const void *gpa, const void *frame, u64 permissions);
u64 *get_guest_pte(const void *page);
void set_cpl(int cpl);
void enter_guest(void);
enum exit_reason resume_guest(void);
enum exit_reason run_guest(const char *code, const void *di);
struct oracle_reply call_oracle_in_guest(enum oracle_op op, u64 di, u64 si);

u64 read_guest_memory(const void *address);
void load_pcid(u64 cr3_bits);

void check_equal(const char *expression, u64 actual, u64 expected);
#define CHECK(actual, expected) check_equal(#actual, (u64)(actual), (u64)(expected))

struct scenario {
	const char *name;
	void (*run)(void);
};

extern const struct scenario __start_scenarios[], __stop_scenarios[];

#define __scenario __attribute__((used, section("scenarios")))
#define SCENARIO(name)							\
	static void name(void);						\
	static const struct scenario name##_entry __scenario = { #name, name }; \
	static void name(void)

#endif /* HYPERVISOR_H */
