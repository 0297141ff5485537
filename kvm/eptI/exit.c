// SPDX-License-Identifier: GPL-2.0
/* Dispatch of the VM exits from a view. */
#include "epti.h"
#include "detect.h"
#include "entries.h"
#include "exemption.h"
#include "frames.h"
#include "invalidate.h"
#include "ldt.h"
#include "lock.h"
#include "state.h"
#include "switch.h"
#include "tracking.h"
#include "unwind.h"
#include "user_access.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"
#include "writes.h"
#include "../vmx/common.h"
#include "trace.h"

#define CR_ACCESS_CR_AND_TYPE	GENMASK(5, 0)
#define CR_ACCESS_MOV_TO_CR3	3
#define CR_ACCESS_REGISTER	GENMASK(11, 8)

#define PENDING_ENABLED_BREAKPOINT	BIT(12)

static bool is_delivering_event(struct kvm_vcpu *vcpu)
{
	return to_vmx(vcpu)->idt_vectoring_info & VECTORING_INFO_VALID_MASK;
}

/* Whether the guest's last instruction raised an exception, intercepted or not. */
static bool has_raised_exception(struct kvm_vcpu *vcpu)
{
	u32 intr_info = vmx_get_intr_info(vcpu);

	return is_delivering_event(vcpu) ||
	       (to_vmx(vcpu)->exit_reason.basic == EXIT_REASON_EXCEPTION_NMI &&
		!is_nmi(intr_info) && !is_machine_check(intr_info));
}

/* The shadow TSS has no I/O bitmap, so a #GP in the user view may be spurious. */
static bool may_be_denied_port_io(struct kvm_vcpu *vcpu)
{
	struct kvm_queued_exception *exception = &vcpu->arch.exception;

	return vcpu->epti.view == EPTI_VIEW_USER && exception->injected &&
	       exception->vector == GP_VECTOR && !exception->error_code &&
	       epti_in_user_mode(vcpu);
}

/* The new PML4 is tracked or checked before the next VM entry, as after any other change of CR3. */
static int handle_cr3_load(struct kvm_vcpu *vcpu, unsigned long qualification)
{
	u64 cr3 = kvm_register_read(vcpu, FIELD_GET(CR_ACCESS_REGISTER, qualification));
	struct epti_vcpu *epti = to_epti(vcpu);
	int r;

	++vcpu->stat.epti_cr3_exits;
	trace_kvm_epti_cr3_load(vcpu, cr3);

	r = kvm_complete_insn_gp(vcpu, kvm_set_cr3(vcpu, cr3));

	if (epti->mode == EPTI_MODE_EXEMPT) {
		epti_handle_exempt_cr3_load(vcpu, cr3);
	} else {
		epti_record_cr3_miss(epti, cr3);
		epti_set_needs_sync(epti);
	}
	return r;
}

/* An MTF exit precedes a debug trap, which the injection of another event would drop. */
static void queue_pending_debug_trap(struct kvm_vcpu *vcpu)
{
	unsigned long pending_exceptions = vmcs_readl(GUEST_PENDING_DBG_EXCEPTIONS);

	if (!(pending_exceptions & (DR6_BS | PENDING_ENABLED_BREAKPOINT)) || vcpu->guest_debug ||
	    (vmx_get_interrupt_shadow(vcpu) & KVM_X86_SHADOW_INT_MOV_SS))
		return;

	vmcs_writel(GUEST_PENDING_DBG_EXCEPTIONS, 0);
	kvm_queue_exception_p(vcpu, DB_VECTOR, pending_exceptions);
}

/* Reinject a #PF that epti_intercepts_fetch_faults() has intercepted outside a stub. */
static bool reinject_fetch_fault(struct kvm_vcpu *vcpu)
{
	struct x86_exception fault = { .vector = PF_VECTOR, .error_code_valid = true };

	if (!epti_clears_only(to_epti(vcpu)) || !is_page_fault(vmx_get_intr_info(vcpu)) ||
	    vcpu->arch.apf.host_apf_flags || vmx_need_pf_intercept(vcpu))
		return false;

	fault.error_code = vmcs_read32(VM_EXIT_INTR_ERROR_CODE);
	fault.address = vmx_get_exit_qual(vcpu);
	kvm_inject_emulated_page_fault(vcpu, &fault);
	return true;
}

/* The cases of dispatch_exit(). */
#define DISPATCHED_EXITS	(BIT(EXIT_REASON_EXCEPTION_NMI) | BIT(EXIT_REASON_VMFUNC) | \
				 BIT(EXIT_REASON_MONITOR_TRAP_FLAG) | \
				 BIT(EXIT_REASON_EPT_MISCONFIG) | BIT(EXIT_REASON_CR_ACCESS))

static bool dispatch_exit(struct kvm_vcpu *vcpu, int *r)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	unsigned long qualification;

	*r = 1;

	/*
	 * Linux identifies a faulting IRET by its address, so the original code must
	 * raise the exception again.  The original code also runs after a #UD that a
	 * patch raised.
	 */
	if ((epti_was_in_exit_stub(epti) || epti->unwind.trap) && has_raised_exception(vcpu)) {
		kvm_clear_exception_queue(vcpu);
		if (epti->unwind.trap == EPTI_TRAP_CR3_LOAD)
			epti_handle_cr3_trap(epti->vm);
		else
			epti_bypass_patches(vcpu);
		return true;
	}

	if (may_be_denied_port_io(vcpu) && epti_emulate_port_io(vcpu, r))
		return true;

	switch (to_vmx(vcpu)->exit_reason.basic) {
	case EXIT_REASON_EXCEPTION_NMI:
		return reinject_fetch_fault(vcpu);
	case EXIT_REASON_VMFUNC:
		kvm_queue_exception(vcpu, UD_VECTOR);
		return true;
	case EXIT_REASON_MONITOR_TRAP_FLAG:
		queue_pending_debug_trap(vcpu);
		return true;
	case EXIT_REASON_EPT_MISCONFIG:
		/* KVM has an MMIO SPTE that predates the window. */
		if (!epti_in_window(epti->vm, gpa_to_gfn(vmcs_read64(GUEST_PHYSICAL_ADDRESS))))
			return false;
		scoped_guard(epti_vm, epti->vm)
			epti_relocate_window(epti->vm);
		return true;
	case EXIT_REASON_CR_ACCESS:
		qualification = vmx_get_exit_qual(vcpu);
		if ((qualification & CR_ACCESS_CR_AND_TYPE) != CR_ACCESS_MOV_TO_CR3)
			return false;
		*r = handle_cr3_load(vcpu, qualification);
		return true;
	default:
		return false;
	}
}

static noinline bool handle_exit(struct kvm_vcpu *vcpu, int *r)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);

	if (vmx->fail || vmx->exit_reason.failed_vmentry) {
		/* KVM has not called epti_record_exit(). */
		if (epti_uses_ldt_copy(vmx->epti))
			epti_unload_ldt_copy(vcpu);
		else if (epti_clears_only(vmx->epti))
			epti_end_step(vcpu);
		return false;
	}

	if (vmx->epti->unwind.stub.kind)
		epti_leave_stub(vcpu);

	if (!dispatch_exit(vcpu, r))
		return false;

	++vcpu->stat.epti_exits;
	return true;
}

/**
 * epti_handle_exit() - Leave any stub, and handle a VM exit that EPTI caused
 * @vcpu: the vCPU
 * @r: receives the exit handler's return value
 *
 * This runs at every VM exit, so the common case must execute only inline tests.
 *
 * Context: May take vm->lock.  @vcpu must be loaded.
 * Return: %true if the exit was handled.
 */
bool epti_handle_exit(struct kvm_vcpu *vcpu, int *r)
{
	struct vcpu_vmx *vmx = to_vmx(vcpu);
	u32 reason = vmx->exit_reason.full;

	/* After a failed VM entry, the reason has a high bit or is EXIT_REASON_UNDEFINED. */
	if (likely(reason < BITS_PER_LONG && !(BIT(reason) & DISPATCHED_EXITS) &&
		   !vmx->epti->unwind.stub.kind && !vcpu->arch.exception.injected))
		return false;

	return handle_exit(vcpu, r);
}

static int handle_slow_entry(struct kvm_vcpu *vcpu, const struct epti_violation *violation)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	++vcpu->stat.epti_slow_entries;
	trace_kvm_epti_slow_entry(vcpu, violation->va);

	if (READ_ONCE(vm->trampolines.installed)) {
		guard(epti_vm)(vm);
		epti_expose_gdt(vcpu, violation->va);
		epti_redirect_entries(vcpu);
	}
	return 1;
}

/* The vCPU has left the stub already.  Remove the cause of the violation before the retry. */
static int handle_stub_violation(struct kvm_vcpu *vcpu, const struct epti_violation *violation)
{
	bool mapped = false;

	if (!epti_clears_only(to_epti(vcpu))) {
		guard(epti_vm)(to_epti_vm(vcpu));
		mapped = epti_is_in_ldt(vcpu, violation->va) ? epti_copy_ldt(vcpu, false) :
			  epti_expose_gdt(vcpu, violation->va);
	}

	if (!mapped && epti_was_in_exit_stub(to_epti(vcpu)))
		epti_bypass_patches(vcpu);
	return 1;
}

/* The guest has a device in the window, or has accessed it through one of EPTI's L3 entries. */
static int handle_window_violation(struct kvm_vcpu *vcpu, u64 va)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_walk walk;

	guard(epti_vm)(vm);

	/* The window may have moved since the exit. */
	if (kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu))
		return 1;

	epti_walk(&space, va, &walk);
	if (!walk.depth || epti_walk_enters_window(vm, &walk))
		epti_relocate_window(vm);
	else
		epti_zap_shadow_state(vm);
	return 1;
}

/* The kernel could not fetch an instruction.  Grant execution if the guest's walk permits it. */
static void handle_kernel_fetch(struct kvm_vcpu *vcpu, const struct epti_violation *violation)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	u64 va = violation->va;
	struct epti_walk walk;

	/* EPTI_CLEARING has ended since the exit, and the fetch may be a process's. */
	if (epti_clears_only(to_epti(vcpu)))
		return;

	epti_check_kernel_fetch(vcpu, va);

	if (vm->state.phase == EPTI_PROBING) {
		/* No user code runs in this phase, so the grant depends on no walk. */
		walk = (struct epti_walk){ .gpa = gfn_to_gpa(violation->gfn) };
	} else if (vm->state.phase != EPTI_ACTIVE || !epti_has_four_levels(vcpu) ||
		   !epti_walk(&space, va, &walk) || !walk.executable) {
		/* The violation has flushed the stale TLB entry, so the retry raises #PF. */
		return;
	} else if (walk.user) {
		epti_reject_guest(vm, KVM_EPTI_REASON_KERNEL_ON_USER_PAGES);
		return;
	}

	epti_grant_exec(vcpu, va, &walk);
}

static int handle_kernel_violation(struct kvm_vcpu *vcpu, const struct epti_violation *violation)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_frame *frame;

	if (epti_in_window(vm, violation->gfn))
		return handle_window_violation(vcpu, violation->va);

	if (violation->access & EPTI_W)
		return epti_handle_write(vcpu, violation);

	if (violation->access & EPTI_R) {
		trace_kvm_epti_text_read(vcpu, violation->va);
		epti_bypass_patches(vcpu);
		return 1;
	}

	guard(epti_vm)(vm);

	frame = epti_find_frame(vm, violation->gfn);
	if (frame && frame->page[EPTI_VIEW_KERNEL] && !frame->patched)
		epti_zap_shadow_state(vm);
	else
		handle_kernel_fetch(vcpu, violation);
	return 1;
}

static bool dispatch_violation(struct kvm_vcpu *vcpu, const struct epti_violation *violation,
			       u8 permissions, int *r)
{
	enum epti_view view = vcpu->epti.view;
	u8 allowed_access = kvm_epti_get_access(vcpu->kvm, view, violation->gfn);
	bool is_user_access = epti_in_user_mode(vcpu) && !violation->in_event;

	*r = 1;

	if (epti_is_kernel_view(view) && is_user_access && !epti_clears_only(to_epti(vcpu))) {
		++vcpu->stat.epti_slow_returns;
		trace_kvm_epti_slow_return(vcpu, violation->va);
		return true;
	}

	/* Under MBEC, a fetch that the entry allows fails only on a user page. */
	if (epti_is_kernel_view(view) && (violation->access & permissions & EPTI_X)) {
		guard(epti_vm)(to_epti_vm(vcpu));
		handle_kernel_fetch(vcpu, violation);
		return true;
	}

	if (!(violation->access & ~allowed_access))
		return false;

	if (to_epti(vcpu)->unwind.stub.kind)
		*r = handle_stub_violation(vcpu, violation);
	else if (view != EPTI_VIEW_USER)
		*r = handle_kernel_violation(vcpu, violation);
	else if (!is_user_access)
		*r = handle_slow_entry(vcpu, violation);
	else if (allowed_access == (EPTI_R | EPTI_X) &&
		 !epti_in_window(to_epti_vm(vcpu), violation->gfn))
		*r = epti_handle_write(vcpu, violation);
	else
		*r = epti_handle_user_access(vcpu, violation);
	return true;
}

/**
 * epti_handle_violation() - Handle an EPT violation in a view
 * @vcpu: the vCPU
 * @gpa: the guest-physical address
 * @qualification: the exit qualification
 * @r: receives the exit handler's return value
 *
 * Context: May take vm->lock.  @vcpu must be loaded.
 * Return: %true if it was handled, or %false if the view allows the access and KVM has
 *	   not mapped the page.
 */
bool epti_handle_violation(struct kvm_vcpu *vcpu, gpa_t gpa, unsigned long qualification, int *r)
{
	struct epti_violation violation = {
		.gfn = gpa_to_gfn(gpa),
		.va = vmcs_readl(GUEST_LINEAR_ADDRESS),
		.access = qualification & EPTI_RWX,
		.in_walk = !(qualification & EPT_VIOLATION_GVA_TRANSLATED),
		.in_event = is_delivering_event(vcpu),
	};
	u8 permissions = FIELD_GET(EPT_VIOLATION_RWX_MASK, qualification);

	if (!dispatch_violation(vcpu, &violation, permissions, r)) {
		if (!epti_in_window(to_epti_vm(vcpu), violation.gfn))
			return false;

		/* KVM's handler would emulate an access above the guest's MAXPHYADDR. */
		*r = __vmx_handle_ept_violation(vcpu, gpa, qualification);
	}

	++vcpu->stat.epti_exits;
	return true;
}
