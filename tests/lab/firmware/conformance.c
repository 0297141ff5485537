// SPDX-License-Identifier: GPL-2.0
/* Checks the SDM behaviour that EPTI depends on. */
#include "hypervisor.h"

/* An EPT violation's qualification, without the optional bits 11:9 */
#define ACCESS_READ		BIT(0)
#define ACCESS_WRITE		BIT(1)
#define ACCESS_FETCH		BIT(2)
#define ALLOW_READ		BIT(3)
#define ALLOW_WRITE		BIT(4)
#define ALLOW_FETCH		BIT(5)
#define ALLOW_USER_FETCH	BIT(6)
#define IN_PAGE_WALK		BIT(7)
#define FINAL_ADDRESS		(BIT(7) | BIT(8))
#define NMI_UNBLOCKED		BIT(12)

#define INTERRUPT_EXITING	BIT(0)
#define CR3_LOAD_EXITING	BIT(15)
#define TPR_SHADOW		BIT(21)
#define MONITOR_TRAP_FLAG	BIT(27)
#define DESCRIPTOR_EXITING	BIT(2)
#define VIRTUAL_INTERRUPTS	BIT(9)
#define MODE_BASED_EXECUTE	BIT(22)
#define BLOCKED_BY_NMI		BIT(3)

#define VMCALL_OPCODE		0xc1010f

static u64 get_qualification(enum exit_reason reason)
{
	return reason == EXIT_EPT_VIOLATION ? vmcs_read(QUALIFICATION) & ~0xe00UL : ~0UL;
}

static void set_ept_permissions(const void *page, u64 permissions)
{
	ept_map(0, page, page, permissions);
	flush_view(0);
}

static enum exit_reason switch_and_jump(u64 view, const void *target)
{
	regs.ax = 0;
	regs.cx = view;
	return run_guest(guest_switch_and_jump, target);
}

SCENARIO(vmfunc)
{
	for (int cpl = 0; cpl <= 3; cpl += 3) {
		set_cpl(cpl);
		CHECK(switch_and_jump(1, guest_done), EXIT_VMCALL);
		CHECK(vmcs_read(EPT_POINTER), eptps[1]);
		CHECK(switch_and_jump(2, guest_done), EXIT_VMFUNC);
		CHECK(switch_and_jump(512, guest_done), EXIT_VMFUNC);
		CHECK(vmcs_read(GUEST_RIP), guest_switch_and_jump);
		CHECK(vmcs_read(EPT_POINTER), eptps[1]);
		vmcs_write(EPT_POINTER, eptps[0]);
	}
}

SCENARIO(fetch_after_vmfunc)
{
	ept_map(1, guest_jump, 0, 0);
	CHECK(switch_and_jump(0, guest_done), EXIT_VMCALL);
	CHECK(get_qualification(switch_and_jump(1, guest_done)), ACCESS_FETCH | FINAL_ADDRESS);
	CHECK(vmcs_read(GUEST_RIP), guest_jump);
}

SCENARIO(instruction_across_pages)
{
	static PAGE_ALIGNED unsigned char code[2 * PAGE_SIZE];
	unsigned char *second_page = code + PAGE_SIZE;

	second_page[-1] = 0xb0;	/* mov $imm8, %al */
	*(u64 *)second_page = VMCALL_OPCODE << 8 | 1;
	page_b[0] = VMCALL_OPCODE << 8 | 2;
	ept_map(1, second_page, page_b, EPT_ALL);
	for (int view = 0; view < 2; view++) {
		CHECK(switch_and_jump(view, second_page - 1), EXIT_VMCALL);
		CHECK(regs.ax, view + 1);
	}
	set_ept_permissions(second_page, EPT_R);
	CHECK(get_qualification(switch_and_jump(0, second_page - 1)),
	      ACCESS_FETCH | ALLOW_READ | FINAL_ADDRESS);
	CHECK(vmcs_read(GUEST_RIP), second_page - 1);
	CHECK(vmcs_read(GUEST_LINEAR_ADDRESS), second_page);
}

SCENARIO(execute_only)
{
	page_a[0] = VMCALL_OPCODE;
	set_ept_permissions(page_a, EPT_X);
	CHECK(run_guest(guest_jump, page_a), EXIT_VMCALL);
	CHECK(get_qualification(run_guest(guest_read, (void *)UPPER_HALF_BASE + 8)),
	      ACCESS_READ | ALLOW_FETCH | FINAL_ADDRESS);
	CHECK(vmcs_read(GUEST_LINEAR_ADDRESS), UPPER_HALF_BASE + 8);
	CHECK(vmcs_read(GUEST_PHYSICAL_ADDRESS), &page_a[1]);
}

SCENARIO(mbec)
{
	const void *supervisor_alias = (void *)UPPER_HALF_BASE;

	vmcs_set_bits(SECONDARY_CONTROLS, MODE_BASED_EXECUTE);
	page_a[0] = VMCALL_OPCODE;

	/* All fetches are at CPL 0: the U/S bit of the address selects the execute permission. */
	set_ept_permissions(page_a, EPT_X);
	CHECK(run_guest(guest_jump, supervisor_alias), EXIT_VMCALL);
	CHECK(get_qualification(run_guest(guest_jump, page_a)),
	      ACCESS_FETCH | ALLOW_FETCH | FINAL_ADDRESS);

	set_ept_permissions(page_a, EPT_USER_X);
	CHECK(run_guest(guest_jump, page_a), EXIT_VMCALL);
	CHECK(get_qualification(run_guest(guest_jump, supervisor_alias)),
	      ACCESS_FETCH | ALLOW_USER_FETCH | FINAL_ADDRESS);
	CHECK(get_qualification(run_guest(guest_read, page_a)),
	      ACCESS_READ | ALLOW_USER_FETCH | FINAL_ADDRESS);
}

SCENARIO(page_walk)
{
	const u64 flag_update_qualification = ACCESS_READ | ACCESS_WRITE | ALLOW_READ |
					      IN_PAGE_WALK;
	const void *address = (void *)UPPER_HALF_BASE;

	set_ept_permissions(kernel_l3, 0);
	CHECK(get_qualification(run_guest(guest_write, address)), ACCESS_READ | IN_PAGE_WALK);
	CHECK(vmcs_read(GUEST_PHYSICAL_ADDRESS), kernel_l3);
	CHECK(vmcs_read(GUEST_LINEAR_ADDRESS), address);

	set_ept_permissions(kernel_l3, EPT_R);
	CHECK(run_guest(guest_read, address), EXIT_VMCALL);
	kernel_l3[0] &= ~PTE_ACCESSED;
	CHECK(get_qualification(run_guest(guest_read, address)), flag_update_qualification);
	CHECK(kernel_l3[0] & PTE_ACCESSED, 0);

	set_ept_permissions(kernel_l3, EPT_ALL);
	set_ept_permissions(kernel_l1, EPT_R);
	kernel_l1[0] &= ~PTE_DIRTY;
	CHECK(run_guest(guest_read, address), EXIT_VMCALL);
	CHECK(get_qualification(run_guest(guest_write, address)), flag_update_qualification);
	CHECK(vmcs_read(GUEST_PHYSICAL_ADDRESS), kernel_l1);
}

static void check_interrupted_delivery(const char *code, u64 injected_event, u64 expected_event)
{
	vmcs_write(ENTRY_EVENT, injected_event);
	CHECK(run_guest(code, 0), EXIT_EPT_VIOLATION);
	CHECK(vmcs_read(IDT_VECTORING), expected_event);
	CHECK(vmcs_read(GUEST_RIP), code);
	CHECK(vmcs_read(GUEST_RSP), &guest_stack[256]);
	vmcs_write(INTERRUPTIBILITY, 0);
}

SCENARIO(event_delivery)
{
	const void *delivery_pages[] = { idt, gdt, guest_stack };
	const u64 interrupt_event = EVENT_VALID | 0x30;

	for (int page_index = 0; page_index < 3; page_index++) {
		set_ept_permissions(delivery_pages[page_index], 0);
		check_interrupted_delivery(guest_nops, interrupt_event, interrupt_event);
		check_interrupted_delivery(guest_nops, EVENT_NMI, EVENT_NMI);
		check_interrupted_delivery(guest_ud2, 0, EVENT_VALID | 0x306);
		check_interrupted_delivery(guest_int, 0, EVENT_VALID | 0x480);
		CHECK(vmcs_read(INSTRUCTION_LENGTH), 2);
		set_ept_permissions(delivery_pages[page_index], EPT_ALL);
	}
}

static bool get_saved_resume_flag(const char *code, u64 injected_event, u64 extra_rflags)
{
	vmcs_write(GUEST_RFLAGS, 2 | RFLAGS_IF | extra_rflags);
	vmcs_write(ENTRY_EVENT, injected_event);
	CHECK(run_guest(code, page_a), EXIT_EPT_VIOLATION);
	return vmcs_read(GUEST_RFLAGS) & RFLAGS_RF;
}

/* An EPT violation saves RF as 1, or during event delivery as that event would push it. */
SCENARIO(resume_flag)
{
	const u64 interrupt_event = EVENT_VALID | 0x30;

	set_ept_permissions(page_a, 0);
	set_ept_permissions(idt, 0);
	CHECK(get_saved_resume_flag(guest_read, 0, 0), true);
	CHECK(get_saved_resume_flag(guest_ud2, 0, 0), true);
	CHECK(get_saved_resume_flag(guest_int, 0, 0), false);
	CHECK(get_saved_resume_flag(guest_int, 0, RFLAGS_RF), false);
	CHECK(get_saved_resume_flag(guest_nops, interrupt_event, 0), false);
	CHECK(get_saved_resume_flag(guest_nops, interrupt_event, RFLAGS_RF), true);
}

SCENARIO(iret)
{
	u64 *interrupt_frame = &guest_stack[256];

	set_ept_permissions(guest_stack, 0);
	CHECK(get_qualification(run_guest(guest_iret, 0)), ACCESS_READ | FINAL_ADDRESS);
	vmcs_write(INTERRUPTIBILITY, BLOCKED_BY_NMI);
	CHECK(get_qualification(run_guest(guest_iret, 0)),
	      ACCESS_READ | FINAL_ADDRESS | NMI_UNBLOCKED);
	CHECK(vmcs_read(INTERRUPTIBILITY), 0);

	set_ept_permissions(guest_stack, EPT_ALL);
	interrupt_frame[0] = (u64)guest_done;
	interrupt_frame[1] = USER_CS;
	interrupt_frame[4] = USER_DS;
	gdt[USER_DS / 8] &= ~BIT(40);	/* the descriptor's accessed bit */
	set_ept_permissions(gdt, EPT_R);
	CHECK(get_qualification(run_guest(guest_iret, 0)),
	      ACCESS_WRITE | ALLOW_READ | FINAL_ADDRESS);
	CHECK(vmcs_read(GUEST_CS), KERNEL_CS);
}

SCENARIO(cr3_targets)
{
	vmcs_set_bits(CPU_CONTROLS, CR3_LOAD_EXITING);
	vmcs_write(CR3_TARGET_COUNT, 2);
	vmcs_write(CR3_TARGET0, (u64)pml4 | 1);
	vmcs_write(CR3_TARGET0 + 2, (u64)pml4 | 2 | CR3_NO_FLUSH);

	CHECK(run_guest(guest_load_cr3, (void *)pml4 + 1), EXIT_VMCALL);
	CHECK(run_guest(guest_load_cr3, (void *)((u64)pml4 | 1 | CR3_NO_FLUSH)), EXIT_CR_ACCESS);
	CHECK(run_guest(guest_load_cr3, (void *)pml4 + 2), EXIT_CR_ACCESS);
	CHECK(run_guest(guest_load_cr3, (void *)((u64)pml4 | 2 | CR3_NO_FLUSH)), EXIT_VMCALL);
	CHECK(vmcs_read(GUEST_CR3), (u64)pml4 | 2);
}

SCENARIO(monitor_trap_flag)
{
	const u64 cpu_controls = vmcs_read(CPU_CONTROLS);

	vmcs_set_bits(CPU_CONTROLS, MONITOR_TRAP_FLAG);
	CHECK(run_guest(guest_nops, 0), EXIT_MTF);
	CHECK(vmcs_read(GUEST_RIP), guest_nops + 1);
	CHECK(run_guest(guest_ud2, 0), EXIT_MTF);
	CHECK(vmcs_read(GUEST_RIP), guest_handler);
	vmcs_write(ENTRY_EVENT, EVENT_NMI);
	CHECK(run_guest(guest_nops, 0), EXIT_MTF);
	CHECK(vmcs_read(GUEST_RIP), guest_handler);
	CHECK(switch_and_jump(0, 0), EXIT_MTF);
	CHECK(vmcs_read(GUEST_RIP), guest_jump);

	set_ept_permissions(idt, 0);
	vmcs_set_bits(GUEST_RFLAGS, RFLAGS_IF);
	vmcs_write(ENTRY_EVENT, EVENT_VALID | 0x30);
	CHECK(run_guest(guest_nops, 0), EXIT_EPT_VIOLATION);

	vmcs_write(CPU_CONTROLS, cpu_controls);
	vmcs_write(ENTRY_EVENT, EVENT_VALID | 0x700);	/* a pending MTF exit */
	CHECK(run_guest(guest_nops, 0), EXIT_MTF);
	CHECK(vmcs_read(GUEST_RIP), guest_nops);
}

SCENARIO(descriptor_table_exiting)
{
	const u64 lidt_instruction_id = 3;

	vmcs_set_bits(SECONDARY_CONTROLS, DESCRIPTOR_EXITING);
	CHECK(run_guest(guest_lidt, page_a), EXIT_GDTR_IDTR);
	CHECK(vmcs_read(INSTRUCTION_INFO) >> 28 & 3, lidt_instruction_id);
	CHECK(vmcs_read(GUEST_IDTR_BASE), idt);
}

SCENARIO(single_step_system_call)
{
	wrmsr(MSR_STAR, (u64)KERNEL_CS << 32 | (u64)(USER_DS - 8) << 48);
	wrmsr(MSR_LSTAR, (u64)guest_nops);
	wrmsr(MSR_SYSCALL_MASK, RFLAGS_TF);
	vmcs_write(EXCEPTION_BITMAP, BIT(1));

	set_cpl(3);
	vmcs_set_bits(GUEST_RFLAGS, RFLAGS_TF);
	CHECK(run_guest(guest_syscall, 0), EXIT_VMCALL);

	regs.cx = (u64)guest_nops;
	CHECK(run_guest(guest_sysret, (void *)RFLAGS_TF), EXIT_EXCEPTION);
	CHECK(vmcs_read(GUEST_RIP), guest_nops);
}

static void raise_host_interrupt(void)
{
	const u64 x2apic_enabled = 0xfee00d00;

	wrmsr(MSR_APIC_BASE, x2apic_enabled);
	wrmsr(MSR_APIC_SPURIOUS, 0x1ff);
	wrmsr(MSR_APIC_SELF_IPI, 0x30);
}

SCENARIO(host_interrupt_with_if_clear)
{
	vmcs_set_bits(PIN_CONTROLS, INTERRUPT_EXITING);
	vmcs_write(GUEST_RFLAGS, 2);
	raise_host_interrupt();
	CHECK(run_guest(guest_nops, 0), EXIT_INTERRUPT);
}

SCENARIO(virtual_interrupt)
{
	const u64 vector = 0x40;

	vmcs_set_bits(PIN_CONTROLS, INTERRUPT_EXITING);
	vmcs_set_bits(CPU_CONTROLS, TPR_SHADOW);
	vmcs_set_bits(SECONDARY_CONTROLS, VIRTUAL_INTERRUPTS);
	vmcs_write(VIRTUAL_APIC_PAGE, (u64)page_b);

	vmcs_write(INTERRUPT_STATUS, vector);
	set_ept_permissions(idt, 0);
	check_interrupted_delivery(guest_nops, 0, EVENT_VALID | vector);

	vmcs_write(INTERRUPT_STATUS, vector);
	vmcs_write(GUEST_RFLAGS, 2);
	raise_host_interrupt();
	CHECK(run_guest(guest_nops, 0), EXIT_INTERRUPT);
}
