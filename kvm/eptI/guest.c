// SPDX-License-Identifier: GPL-2.0
/*
 * The checks of snapshot.c and kpti.c, applied to the guest that a vCPU runs.  These
 * functions have no side effects and use no EPTI state, so KVM_PREDICT_EPTI_STATE can
 * call them.
 */
#include "epti.h"
#include "guest.h"
#include "kpti.h"
#include "snapshot.h"
#include "vm.h"

/**
 * epti_runs_os() - Check whether a vCPU runs an operating system
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.
 * Return: %false for firmware, boot loaders and SMM.
 */
bool epti_runs_os(struct kvm_vcpu *vcpu)
{
	return is_paging(vcpu) && !is_smm(vcpu) &&
	       epti_shows_os(epti_in_user_mode(vcpu), is_long_mode(vcpu), epti_get_lstar(vcpu),
			     vmx_get_segment_base(vcpu, VCPU_SREG_TR));
}

static bool is_in_hypervisor(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->nested.vmxon && !epti_in_user_mode(vcpu);
}

/*
 * Returns 0 if the kernel has no SYSCALL handler.  In VMX operation, LSTAR may be that of
 * a nested guest.
 */
static u64 get_syscall_entry_point(struct kvm_vcpu *vcpu)
{
	return is_long_mode(vcpu) && !is_in_hypervisor(vcpu) ? epti_get_lstar(vcpu) : 0;
}

static struct epti_snapshot take_snapshot(struct kvm_vcpu *vcpu)
{
	struct kvm_segment ldt;

	vmx_get_segment(vcpu, &ldt, VCPU_SREG_LDTR);
	return (struct epti_snapshot){
		.space = epti_get_addr_space(vcpu),
		.user_mode = epti_in_user_mode(vcpu),
		.in_hypervisor = is_in_hypervisor(vcpu),
		.syscall_entry = get_syscall_entry_point(vcpu),
		.idt_base = vmcs_readl(GUEST_IDTR_BASE),
		.gdt_base = vmcs_readl(GUEST_GDTR_BASE),
		.gdt_limit = vmcs_read32(GUEST_GDTR_LIMIT),
		.tss_base = vmx_get_segment_base(vcpu, VCPU_SREG_TR),
		.ldt_base = ldt.base, .ldt_limit = ldt.limit, .has_ldt = !ldt.unusable,
	};
}

/**
 * epti_get_entry_point() - Get the guest kernel's entry point
 * @vcpu: the vCPU
 *
 * VM exit handlers call this, so it takes no snapshot.
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: The address of the SYSCALL handler, or of the #PF handler if LSTAR is unusable.
 */
u64 epti_get_entry_point(struct kvm_vcpu *vcpu)
{
	u64 entry_point = get_syscall_entry_point(vcpu);
	struct epti_addr_space space;

	if (entry_point)
		return entry_point;

	space = epti_get_addr_space(vcpu);
	return epti_read_page_fault_handler(&space, vmcs_readl(GUEST_IDTR_BASE));
}

/**
 * epti_check_guest_mode() - Check the guest's paging mode and kernel address
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.
 * Return: Why the guest is unsupported, or KVM_EPTI_REASON_NONE.
 */
enum kvm_epti_reason epti_check_guest_mode(struct kvm_vcpu *vcpu)
{
	struct epti_snapshot snapshot = take_snapshot(vcpu);

	return epti_snapshot_check_mode(&snapshot);
}

/**
 * epti_has_call_gates() - Search the GDT and the LDT for a call gate
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: %true if either table has a present call gate.
 */
bool epti_has_call_gates(struct kvm_vcpu *vcpu)
{
	struct epti_snapshot snapshot = take_snapshot(vcpu);

	return epti_snapshot_has_call_gates(&snapshot);
}

/**
 * epti_check_guest_layout() - Check the memory layout of a guest with four-level paging
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: Why the guest is unsupported, or KVM_EPTI_REASON_NONE.
 */
enum kvm_epti_reason epti_check_guest_layout(struct kvm_vcpu *vcpu)
{
	u64 *pml4 __free(kfree) = kmalloc(PAGE_SIZE, GFP_KERNEL_ACCOUNT);
	struct epti_snapshot snapshot = take_snapshot(vcpu);

	return epti_snapshot_check_layout(&snapshot, pml4);
}

/**
 * epti_entry_loads_cr3() - Check whether the guest's entry code loads CR3
 * @vcpu: the vCPU
 *
 * This is the only KPTI test that works while @vcpu is in kernel mode.
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: %true if the entry code has a CR3 load.
 */
bool epti_entry_loads_cr3(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);

	return epti_find_cr3_load(&space, epti_get_entry_point(vcpu)) != EPTI_CR3_LOAD_NONE;
}

/**
 * epti_check_guest_kpti() - Probe the current process for the guest's KPTI
 * @vcpu: the vCPU
 *
 * @vcpu must be in user mode: under KPTI, the kernel-mode page tables still map the
 * kernel.
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: The result of epti_probe_kpti().
 */
enum epti_kpti epti_check_guest_kpti(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);

	return epti_probe_kpti(&space, epti_get_entry_point(vcpu));
}
