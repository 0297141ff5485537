// SPDX-License-Identifier: GPL-2.0
/* Selection of a vCPU's view and VM-execution controls before each VM entry. */
#include "epti.h"
#include "detect.h"
#include "entries.h"
#include "exemption.h"
#include "fast_path.h"
#include "ldt.h"
#include "lock.h"
#include "offload.h"
#include "state.h"
#include "status.h"
#include "switch.h"
#include "tracking.h"
#include "trampolines.h"
#include "unwind.h"
#include "vm.h"

static void clear_cpu_buffers(void)
{
	/* Otherwise the host executes VERW at every VM entry. */
	if (!cpu_feature_enabled(X86_FEATURE_CLEAR_CPU_BUF))
		x86_clear_cpu_buffers();
}

/*
 * In EPTI_CLEARING, every VM entry executes VERW.  That covers a step over a patched
 * instruction, and an NMI handler's return, after which the NMI window causes a VM exit.
 */
static noinline void finish_clearing_entry(struct kvm_vcpu *vcpu)
{
	if (vcpu->epti.view == EPTI_VIEW_UNPATCHED)
		exec_controls_setbit(to_vmx(vcpu), CPU_BASED_MONITOR_TRAP_FLAG);
	if (vcpu->arch.nmi_injected || vmx_get_nmi_mask(vcpu))
		exec_controls_setbit(to_vmx(vcpu), CPU_BASED_NMI_WINDOW_EXITING);
	clear_cpu_buffers();
}

/**
 * epti_finish_entry() - Load the LDT copy and execute VERW, directly before a VM entry
 * @vcpu: the vCPU
 *
 * VERW is the trap path's MDS mitigation.
 *
 * Context: @vcpu must be loaded, and interrupts disabled.
 */
void epti_finish_entry(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	if (epti_uses_ldt_copy(epti))
		epti_load_ldt_copy(vcpu);

	if (vcpu->epti.view == EPTI_VIEW_USER) {
		if (!READ_ONCE(epti->vm->state.policy.mds_off_reason))
			clear_cpu_buffers();
	} else if (epti_clears_only(epti)) {
		finish_clearing_entry(vcpu);
	}
}

/**
 * epti_intercepts_fetch_faults() - Check whether a supervisor fetch's #PF must cause a VM exit
 * @vcpu: the vCPU
 *
 * A clearing stub is mapped only in the page tables on which its site is expected to run.
 *
 * Context: @vcpu must be loaded.
 * Return: %true in EPTI_CLEARING.
 */
bool epti_intercepts_fetch_faults(struct kvm_vcpu *vcpu)
{
	return epti_clears_only(to_epti(vcpu));
}

/**
 * epti_record_exit() - Record the view, CR3 and stub in which a vCPU exited
 * @vcpu: the vCPU
 *
 * This completes before a concurrent epti_request_sync() returns.
 *
 * Context: @vcpu must be loaded, and interrupts disabled.
 */
void epti_record_exit(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	u64 eptp = vmcs_read64(EPT_POINTER);

	/* VMFUNC changes the VMCS without an exit. */
	if (eptp != epti->eptps[vcpu->epti.view])
		kvm_epti_set_view(vcpu, eptp == epti->eptps[EPTI_VIEW_USER] ? EPTI_VIEW_USER :
									      epti->kernel_view);

	/*
	 * A load of a CR3 target also changes the VMCS without an exit.  A vCPU that halts
	 * must not keep its old PML4 in use.
	 */
	if (READ_ONCE(epti->vm->tracking.mode) == KVM_EPTI_TRACKING_CR3_TARGET &&
	    !epti->halted_irqs_off)
		epti_set_loaded_cr3(epti, kvm_read_cr3(vcpu));

	if (epti_uses_ldt_copy(epti))
		epti_unload_ldt_copy(vcpu);
	else if (epti_clears_only(epti))
		epti_end_step(vcpu);

	epti_clear_stub_record(epti);
	if (kvm_rip_read(vcpu) - EPTI_CODE_BASE < SZ_1G ||
	    to_vmx(vcpu)->exit_reason.basic == EXIT_REASON_EXCEPTION_NMI)
		epti_record_stub(vcpu);
}

static void set_views_enabled(struct kvm_vcpu *vcpu, bool enable)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	enum epti_exec_control exec_control = vm->window.exec_control;
	bool isolate = enable && exec_control != EPTI_EXEC_UNRESTRICTED;
	struct vcpu_vmx *vmx = to_vmx(vcpu);

	vmx->epti->views_generation = vm->window.generation;
	vmx->epti->mode = enable && !isolate ? EPTI_MODE_CLEAR : EPTI_MODE_ISOLATE;
	vmx_update_exception_bitmap(vcpu);

	secondary_exec_controls_clearbit(vmx, SECONDARY_EXEC_ENABLE_VMFUNC |
					      SECONDARY_EXEC_MODE_BASED_EPT_EXEC);
	if (isolate) {
		vmcs_write64(EPTP_LIST_ADDRESS, __pa(vmx->epti->eptp_list));
		vmcs_write64(VM_FUNCTION_CONTROL, VMX_VMFUNC_EPTP_SWITCHING);
		secondary_exec_controls_setbit(vmx, SECONDARY_EXEC_ENABLE_VMFUNC |
					       (exec_control == EPTI_EXEC_MBEC ?
						SECONDARY_EXEC_MODE_BASED_EPT_EXEC : 0));
	}

	/* The entry area moves with the GS base, and SYSENTER_EIP may hold a stub's address. */
	vmx_set_intercept_for_msr(vcpu, MSR_GS_BASE, MSR_TYPE_W, isolate);
	vmx_set_intercept_for_msr(vcpu, MSR_IA32_SYSENTER_EIP, MSR_TYPE_RW, isolate);

	kvm_epti_reset_view(vcpu, enable ? EPTI_VIEW_KERNEL : EPTI_VIEW_PLAIN);
}

/*
 * A guest that may have to be blocked must be detected before it runs user code.  Not
 * every kernel writes LSTAR first, but each loads a TSS.
 */
static void update_ltr_exiting(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vm *vm = epti->vm;
	bool intercept = vm->state.phase == EPTI_DETECTING &&
		    epti_policy_blocks(&vm->state.policy, KVM_EPTI_REASON_NONE);

	if (intercept)
		secondary_exec_controls_setbit(to_vmx(vcpu), SECONDARY_EXEC_DESC);
	else if (epti->traps_ltr &&
		 !(vmx_umip_emulated() && kvm_is_cr4_bit_set(vcpu, X86_CR4_UMIP)))
		secondary_exec_controls_clearbit(to_vmx(vcpu), SECONDARY_EXEC_DESC);

	/* A write to CR4 clears the control. */
	epti->traps_ltr = intercept;
	if (intercept)
		epti_set_needs_sync(epti);
}

static bool vcpu_needs_sync(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	if (!vcpu->epti.view) {
		epti_record_paging(vcpu);
		return epti->needs_sync || epti_uses_views(vcpu) || epti_needs_detection(vcpu);
	}

	return epti->needs_sync || !epti_uses_views(vcpu) ||
	       epti->memslot_generation != kvm_memslots(vcpu->kvm)->generation ||
	       (epti_traps_cr3(epti->vm) && epti->cr3.tracked != kvm_read_cr3(vcpu));
}

static int report_blocked(struct kvm_vcpu *vcpu)
{
	epti_report_status(to_epti_vm(vcpu));

	vcpu->run->exit_reason = KVM_EXIT_INTERNAL_ERROR;
	vcpu->run->internal.suberror = KVM_INTERNAL_ERROR_EPTI_BLOCKED;
	vcpu->run->internal.data[0] = vcpu->kvm->stat.epti_reason;
	vcpu->run->internal.ndata = 1;
	return 0;
}

/* A migration can bring a vCPU that is in L2 to a host on which its bits are false. */
static int block_nested_guest(struct kvm_vcpu *vcpu)
{
	epti_block_offload_with_vmx(to_epti_vm(vcpu));
	return report_blocked(vcpu);
}

/* Return to stock KVM's code paths, and restore the guest's LSTAR. */
static void disable_hooks(struct kvm_vcpu *vcpu)
{
	vcpu->epti.enabled = false;
	epti_reload_lstar(vcpu);
}

/* Without HLT exiting, KVM keeps entering a vCPU that the guest has taken offline. */
static bool is_halted_irqs_off(struct kvm_vcpu *vcpu)
{
	return kvm_hlt_in_guest(vcpu->kvm) && !(vmx_get_rflags(vcpu) & X86_EFLAGS_IF) &&
	       vmcs_read32(GUEST_ACTIVITY_STATE) == GUEST_ACTIVITY_HLT;
}

static int sync_vcpu(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vm *vm = epti->vm;

	if (epti->mode == EPTI_MODE_EXEMPT) {
		epti_stop_exemption(vcpu);
		epti->mode = EPTI_MODE_ISOLATE;
	}

	if (epti_consume_oom(vm))
		return -ENOMEM;

	epti->memslot_generation = kvm_memslots(vcpu->kvm)->generation;
	epti_update_phase(vcpu);
	if (vm->state.phase == EPTI_INACTIVE &&
	    epti_policy_blocks(&vm->state.policy, vm->status.reason))
		return report_blocked(vcpu);

	/* Outside the views, writes to the GS base are not intercepted. */
	if (vm->state.phase != EPTI_ACTIVE)
		epti_clear_kernel_gs(epti);

	/* CR3 tracking and entry area setup skip a halted vCPU, so keep needs_sync set. */
	epti->halted_irqs_off = is_halted_irqs_off(vcpu);
	if (!epti->halted_irqs_off)
		epti_clear_needs_sync(epti);
	if (vm->supported) {
		bool enable = epti_uses_views(vcpu);

		if (enable != !!vcpu->epti.view ||
		    (enable && epti->views_generation != vm->window.generation))
			set_views_enabled(vcpu, enable);

		update_ltr_exiting(vcpu);
		epti_sync_tracking(vcpu);
		epti_set_patches_enabled(vcpu, epti_sync_entry_area(vcpu));
		epti_sync_calls(vcpu);
		if (epti_sync_exemption(vcpu))
			epti->mode = EPTI_MODE_EXEMPT;
	}
	if (!epti_policy_needs_views(&vm->state.policy))
		disable_hooks(vcpu);

	epti_report_status(vm);
	return 1;
}

static bool needs_revalidation(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	/* A trap-path return is already slow, and may enter an unchecked address space. */
	return time_after_eq(jiffies, epti->detection.revalidation_time) ||
	       (epti_is_kernel_view(vcpu->epti.view) && !epti_clears_only(epti) &&
		(epti->detection.validated_cr3 != kvm_read_cr3(vcpu) ||
		 epti_reached_return_threshold(vcpu)));
}

static int revalidate_vcpu(struct kvm_vcpu *vcpu)
{
	/* Another vCPU has changed the state.  The request aborts this entry. */
	if (kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu))
		return 1;

	epti_revalidate_guest(vcpu);
	epti_redirect_entries(vcpu);
	epti_report_status(to_epti_vm(vcpu));
	return 1;
}

static noinline int call_locked(struct kvm_vcpu *vcpu, int (*fn)(struct kvm_vcpu *vcpu))
{
	guard(epti_vm)(to_epti_vm(vcpu));

	return fn(vcpu);
}

/* A vCPU in the exempt view stays there. */
static __always_inline void select_view(struct kvm_vcpu *vcpu, bool in_user_mode)
{
	if (in_user_mode && !kvm_event_needs_reinjection(vcpu)) {
		if (epti_is_kernel_view(vcpu->epti.view))
			epti_switch_view(vcpu, EPTI_VIEW_USER);
	} else if (vcpu->epti.view == EPTI_VIEW_USER) {
		epti_switch_view(vcpu, to_epti(vcpu)->kernel_view);
	}
}

static noinline void select_view_by_mode(struct kvm_vcpu *vcpu, bool in_user_mode)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	enum epti_view view = epti->step_requested ? EPTI_VIEW_UNPATCHED : epti->kernel_view;

	if (epti->mode == EPTI_MODE_EXEMPT) {
		epti_update_exemption(vcpu, in_user_mode);
		select_view(vcpu, in_user_mode);
	} else if (vcpu->epti.view != view) {
		epti_switch_view(vcpu, view);
	}
}

/**
 * epti_prepare_entry() - Select a vCPU's view before a VM entry
 * @vcpu: the vCPU
 *
 * No vCPU is inside a stub here, so its CPL and pending event determine the view.  This
 * implements the trap path: the handler of an exit from the wrong view only has to
 * return.  An event that KVM injects is delivered through the guest's own IDT.
 *
 * Context: May take vm->lock.  @vcpu must be loaded.
 * Return: 1 to enter the guest, 0 to exit to the VMM, or -ENOMEM.
 */
int epti_prepare_entry(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	bool in_user_mode;
	int r;

	if (kvm_check_request(KVM_REQ_EPTI_SYNC, vcpu)) {
		epti_set_needs_sync(epti);
		epti_request_revalidation(epti);
		epti_discard_ldt_copy(vcpu);
	}

	/* L2 runs on a root of its own, and with another VMCS. */
	if (is_guest_mode(vcpu))
		return epti_offloads_with_vmx(vcpu) ? call_locked(vcpu, block_nested_guest) : 1;

	if (vcpu_needs_sync(vcpu)) {
		epti_set_needs_sync(epti);
		r = call_locked(vcpu, sync_vcpu);
		if (r <= 0 || !vcpu->epti.enabled)
			return r;
	}

	in_user_mode = epti_in_user_mode(vcpu);
	if (in_user_mode && needs_revalidation(vcpu)) {
		r = call_locked(vcpu, revalidate_vcpu);
		if (r <= 0)
			return r;
	}

	if (likely(epti->mode == EPTI_MODE_ISOLATE))
		select_view(vcpu, in_user_mode);
	else
		select_view_by_mode(vcpu, in_user_mode);

	if (epti->ldt.mode)
		epti_sync_ldt_copy(vcpu);
	return 1;
}
