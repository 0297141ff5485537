// SPDX-License-Identifier: GPL-2.0
#include "hypervisor.h"

#define DEBUG_PORT	0xe9
#define SHUTDOWN_PORT	0x8900

#define MSR_FEATURE_CONTROL	0x3a
#define MSR_VMX_BASIC		0x480
#define MSR_VMX_TRUE_PIN	0x48d

enum segment { ES, CS, SS, DS, FS, GS, LDTR, TR };

struct regs regs;
PAGE_ALIGNED u64 idt[512], guest_stack[512], eptps[512], page_a[512], page_b[512];
PAGE_ALIGNED u64 pml4[512], low_l1[512], kernel_l3[512], kernel_l2[512], kernel_l1[512];
static PAGE_ALIGNED u64 low_l3[512], low_l2[512];
static PAGE_ALIGNED u64 vmxon_region[512], vmcs[512];
static PAGE_ALIGNED u64 ept[2][4][512];	/* indexed by view and level */

static void write_port(uint16_t port, const char *text)
{
	while (*text)
		asm volatile("outb %0, %1" : : "a"(*text++), "d"(port));
}

static void print_hex(u64 value)
{
	for (int shift = 60; shift >= 0; shift -= 4)
		write_port(DEBUG_PORT, (char []){ "0123456789abcdef"[value >> shift & 15], 0 });
}

void check_equal(const char *expression, u64 actual, u64 expected)
{
	write_port(DEBUG_PORT, actual == expected ? "PASS: " : "FAIL: ");
	write_port(DEBUG_PORT, expression);
	write_port(DEBUG_PORT, " is ");
	print_hex(actual);
	write_port(DEBUG_PORT, "\n");
}

static uint32_t read_msr_low_bits(uint32_t msr)
{
	uint32_t low_bits;

	asm volatile("rdmsr" : "=a"(low_bits) : "c"(msr) : "edx");
	return low_bits;
}

void wrmsr(uint32_t msr, u64 value)
{
	asm volatile("wrmsr" : : "c"(msr), "a"(value), "d"(value >> 32));
}

u64 vmcs_read(enum vmcs_field field)
{
	u64 value;

	asm volatile("vmread %1, %0" : "=r"(value) : "r"((u64)field));
	return value;
}

void vmcs_write(enum vmcs_field field, u64 value)
{
	asm volatile("vmwrite %0, %1" : : "r"(value), "r"((u64)field));
}

void vmcs_set_bits(enum vmcs_field field, u64 bits)
{
	vmcs_write(field, vmcs_read(field) | bits);
}

void flush_view(int view)
{
	u64 operand[2] = { eptps[view] };

	asm volatile("invept %0, %1" : : "m"(operand), "r"(1UL) : "memory");
}

void flush_vpid(int vpid)
{
	u64 operand[2] = { vpid };

	asm volatile("invvpid %0, %1" : : "m"(operand), "r"(1UL) : "memory");
}

void ept_map(int view, const void *gpa, const void *frame, u64 permissions)
{
	const u64 write_back_type = 6 << 3;

	ept[view][0][(u64)gpa / PAGE_SIZE] = (u64)frame | write_back_type | permissions;
}

u64 *get_guest_pte(const void *page)
{
	return &low_l1[(u64)page / PAGE_SIZE];
}

static void set_segment(enum segment segment, u64 selector, u64 access_rights)
{
	vmcs_write(GUEST_ES + 2 * segment, selector);
	vmcs_write(GUEST_ES_LIMIT + 2 * segment, PAGE_SIZE - 1);
	vmcs_write(GUEST_ES_RIGHTS + 2 * segment, access_rights);
}

void set_cpl(int cpl)
{
	set_segment(CS, cpl ? USER_CS : KERNEL_CS, 0x209b | cpl << 5);
	set_segment(SS, cpl ? USER_DS : KERNEL_DS, 0x4093 | cpl << 5);
}

enum exit_reason resume_guest(void)
{
	enter_guest();
	return vmcs_read(EXIT_REASON);
}

enum exit_reason run_guest(const char *code, const void *di)
{
	regs.di = (u64)di;
	vmcs_write(GUEST_RIP, (u64)code);
	vmcs_write(GUEST_RSP, (u64)&guest_stack[256]);
	return resume_guest();
}

struct oracle_reply call_oracle_in_guest(enum oracle_op op, u64 di, u64 si)
{
	regs = (struct regs){ ORACLE_MAGIC_EAX, op, ORACLE_MAGIC_EDX, .si = si };
	run_guest(guest_oracle, (void *)di);
	return (struct oracle_reply){ !regs.cx, regs.ax, regs.dx };
}

u64 read_guest_memory(const void *address)
{
	return run_guest(guest_read, address) == EXIT_VMCALL ? regs.ax : 0;
}

void load_pcid(u64 cr3_bits)
{
	run_guest(guest_load_cr3, (void *)((u64)pml4 | cr3_bits));
}

static void initialize_memory(void)
{
	const u64 user_pte_flags = PTE_KERNEL | PTE_USER;
	const u64 eptp_flags = 0x1e;	/* four levels, write-back */

	pml4[0] = (u64)low_l3 | user_pte_flags;
	low_l3[0] = (u64)low_l2 | user_pte_flags;
	low_l2[0] = (u64)low_l1 | user_pte_flags;
	pml4[256] = (u64)kernel_l3 | user_pte_flags;
	kernel_l3[0] = (u64)kernel_l2 | user_pte_flags;
	kernel_l2[0] = (u64)kernel_l1 | user_pte_flags;
	kernel_l1[0] = (u64)page_a | PTE_KERNEL;

	for (int view = 0; view < 2; view++) {
		eptps[view] = (u64)ept[view][3] | eptp_flags;
		for (int level = 1; level < 4; level++)
			ept[view][level][0] = (u64)ept[view][level - 1] | EPT_ALL;
		for (u64 page = 0; page < 512 * PAGE_SIZE; page += PAGE_SIZE) {
			ept_map(view, (void *)page, (void *)page, EPT_ALL);
			*get_guest_pte((void *)page) = page | user_pte_flags;
		}
	}
	for (int vector = 0; vector < 256; vector++) {
		u64 handler = (u64)guest_handler;

		idt[2 * vector] = (handler & 0xffff) | KERNEL_CS << 16 | 0xeeUL << 40 |
				  handler >> 16 << 48;
	}
	page_a[0] = 'A';
	page_b[0] = 'B';
}

static void initialize_vmcs(void)
{
	const u64 nmi_exiting = BIT(3), virtual_nmis = BIT(5), secondary_controls = BIT(31);
	const u64 long_mode = BIT(9), use_ept = BIT(1), vpid = BIT(5), vmfunc = BIT(13);
	u64 vmxon_address = (u64)vmxon_region, vmcs_address = (u64)vmcs;

	wrmsr(MSR_FEATURE_CONTROL, 5);
	vmxon_region[0] = read_msr_low_bits(MSR_VMX_BASIC);
	vmcs[0] = vmxon_region[0];
	asm volatile("vmxon %0; vmclear %1; vmptrld %1"
		     : : "m"(vmxon_address), "m"(vmcs_address) : "memory");

	vmcs_write(PIN_CONTROLS, read_msr_low_bits(MSR_VMX_TRUE_PIN) | nmi_exiting | virtual_nmis);
	vmcs_write(CPU_CONTROLS, read_msr_low_bits(MSR_VMX_TRUE_PIN + 1) | secondary_controls);
	vmcs_write(EXIT_CONTROLS, read_msr_low_bits(MSR_VMX_TRUE_PIN + 2) | long_mode);
	vmcs_write(ENTRY_CONTROLS, read_msr_low_bits(MSR_VMX_TRUE_PIN + 3) | long_mode);
	vmcs_write(SECONDARY_CONTROLS, use_ept | vpid | vmfunc);
	vmcs_write(VMFUNC_CONTROLS, 1);
	vmcs_write(VPID, 1);
	vmcs_write(EPT_POINTER, eptps[0]);
	vmcs_write(EPTP_LIST, (u64)eptps);
	vmcs_write(LINK_POINTER, ~0UL);

	vmcs_write(HOST_CR0, CR0_BITS);
	vmcs_write(HOST_CR3, BOOT_TABLES);
	vmcs_write(HOST_CR4, CR4_BITS);
	vmcs_write(HOST_CS, KERNEL_CS);
	vmcs_write(HOST_TR, GDT_LIMIT + 1);

	vmcs_write(GUEST_CR0, CR0_BITS);
	vmcs_write(GUEST_CR3, (u64)pml4);
	vmcs_write(GUEST_CR4, CR4_BITS | BIT(17) /* PCIDE */);
	vmcs_write(GUEST_RFLAGS, 2 | RFLAGS_IF);
	vmcs_write(GUEST_GDTR_BASE, (u64)gdt);
	vmcs_write(GUEST_GDTR_LIMIT, GDT_LIMIT);
	vmcs_write(GUEST_IDTR_BASE, (u64)idt);
	vmcs_write(GUEST_IDTR_LIMIT, PAGE_SIZE - 1);
	for (enum segment segment = ES; segment < TR; segment++)
		set_segment(segment, 0, BIT(16) /* unusable */);
	set_segment(TR, GDT_LIMIT + 1, 0x8b);
	set_cpl(0);
}

static bool are_strings_equal(const char *first_string, const char *second_string)
{
	while (*first_string && *first_string == *second_string)
		first_string++, second_string++;
	return *first_string == *second_string;
}

int main(void)
{
	initialize_memory();
	initialize_vmcs();
	for (const struct scenario *scenario = __start_scenarios; scenario < __stop_scenarios;
	     scenario++) {
		if (are_strings_equal(scenario->name, (char *)SCENARIO_NAME)) {
			scenario->run();
			write_port(DEBUG_PORT, "END\n");
		}
	}
	write_port(SHUTDOWN_PORT, "Shutdown");
	return 0;
}
