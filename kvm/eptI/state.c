// SPDX-License-Identifier: GPL-2.0
/* The VM's policy, and the transitions between its phases. */
#include "epti.h"
#include "frame_ring.h"
#include "invalidate.h"
#include "state.h"
#include "status.h"
#include "tracking.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"

/**
 * epti_reset_state() - Discard all guest state and overrides, and enter EPTI_DETECTING
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_reset_state(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	epti_request_sync(vm);
	epti_zap_shadow_state(vm);
	epti_remove_all_deps(vm);
	epti_stop_tracking(vm);

	WRITE_ONCE(vm->state.phase, EPTI_DETECTING);
	epti_set_reason(vm, KVM_EPTI_REASON_NONE);
	epti_set_exemptions_used(vm, false);
	WRITE_ONCE(vm->state.reject_reason, KVM_EPTI_REASON_NONE);
	vm->state.clearing_failed = false;
	vm->state.kpti_probe_time = jiffies;
	vm->detection = (struct epti_detection){ .fast_path_time = jiffies };
}

/**
 * epti_deactivate() - Enter EPTI_INACTIVE
 * @vm: the VM's state
 * @reason: the reason code
 *
 * The guest runs as on stock KVM, or is blocked, until its kernel or the policy
 * changes.
 *
 * Context: The caller holds vm->lock.
 */
void epti_deactivate(struct epti_vm *vm, enum kvm_epti_reason reason)
{
	enum kvm_epti_reason reject_reason = vm->state.reject_reason;
	unsigned long kpti_probe_time = vm->state.kpti_probe_time;

	lockdep_assert_held(&vm->lock);

	epti_reset_state(vm);
	WRITE_ONCE(vm->state.phase, EPTI_INACTIVE);
	epti_set_reason(vm, reason);
	WRITE_ONCE(vm->state.reject_reason, reject_reason);
	vm->state.kpti_probe_time = kpti_probe_time;
	epti_schedule_audit(vm);
}

/**
 * epti_reject_guest() - Mark the guest as unsupported, and enter EPTI_PROBING
 * @vm: the VM's state
 * @reason: the reason code
 *
 * Only a process's page tables show whether the guest has KPTI, so deactivation is
 * deferred to user mode.  Until then the kernel view executes only frames that the
 * kernel has fetched, in any paging mode.
 *
 * Context: The caller holds vm->lock.
 */
void epti_reject_guest(struct epti_vm *vm, enum kvm_epti_reason reason)
{
	lockdep_assert_held(&vm->lock);

	/* A vCPU may still be handling an exit from before a change of policy. */
	if (!epti_policy_needs_views(&vm->state.policy))
		return;

	epti_reset_state(vm);
	epti_configure_views(vm, EPTI_EXEC_GRANTS, EPTI_NO_WINDOW);
	WRITE_ONCE(vm->state.phase, EPTI_PROBING);
	WRITE_ONCE(vm->state.reject_reason, reason);
	vm->state.guest_clears_buffers = false;
	epti_report_status(vm);
}

/**
 * epti_activate() - Enter EPTI_ACTIVE
 * @vm: the VM's state
 * @window_gfn: the window's first frame
 *
 * Context: The caller holds vm->lock.
 */
void epti_activate(struct epti_vm *vm, gfn_t window_gfn)
{
	bool has_mbec = vm->kvm->stat.epti_host & KVM_EPTI_HOST_MBEC;
	bool clearing_failed = vm->state.clearing_failed;

	lockdep_assert_held(&vm->lock);

	epti_reset_state(vm);
	epti_configure_views(vm, has_mbec ? EPTI_EXEC_MBEC : EPTI_EXEC_GRANTS, window_gfn);
	WRITE_ONCE(vm->state.phase, EPTI_ACTIVE);
	vm->state.guest_clears_buffers = false;
	vm->state.clearing_failed = clearing_failed;
	epti_start_tracking(vm);
	epti_schedule_audit(vm);
}

/**
 * epti_enter_clearing() - Change from EPTI_ACTIVE to EPTI_CLEARING
 * @vm: the VM's state
 *
 * Before it releases the lock, the caller patches the guest's exits or leaves the phase.
 *
 * Context: The caller holds vm->lock.
 */
void epti_enter_clearing(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	epti_deactivate(vm, KVM_EPTI_REASON_GUEST_KPTI);
	epti_configure_views(vm, EPTI_EXEC_UNRESTRICTED, vm->window.base_gfn);
	WRITE_ONCE(vm->state.phase, EPTI_CLEARING);
}

/**
 * epti_abort_clearing() - Leave a guest with KPTI unpatched
 * @vm: the VM's state
 *
 * The trap path can clear the buffers too, but costs far more than KPTI.  So only a
 * policy that forces clearing uses it.
 *
 * Context: The caller holds vm->lock.
 */
void epti_abort_clearing(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	if (epti_policy_forces_clearing(&vm->state.policy)) {
		epti_reset_state(vm);
		vm->state.clearing_failed = true;
	} else {
		epti_deactivate(vm, KVM_EPTI_REASON_GUEST_KPTI);
	}
}

/**
 * epti_apply_policy() - Change the VM's policy
 * @vm: the VM's state
 * @policy: the policy
 *
 * Context: The caller holds vm->lock.
 */
void epti_apply_policy(struct epti_vm *vm, const struct epti_policy *policy)
{
	lockdep_assert_held(&vm->lock);

	/* A guest that stays protected keeps its views, and its stubs unless VERW changes. */
	if (!epti_policy_needs_views(policy) || vm->state.phase != EPTI_ACTIVE)
		epti_reset_state(vm);
	else if (!policy->mds_off_reason != !vm->state.policy.mds_off_reason)
		epti_zap_shadow_state(vm);

	epti_request_sync(vm);
	if (policy->exemptions != vm->state.policy.exemptions) {
		epti_clear_ring(vm, EPTI_RING_EXEMPT);
		epti_set_exemptions_used(vm, false);
	}

	vm->state.policy = *policy;
	vm->state.clearing_failed = false;
	if (epti_policy_forces_clearing(policy))
		vm->state.guest_clears_buffers = false;
	if (!epti_policy_needs_views(policy))
		WRITE_ONCE(vm->state.phase, EPTI_INACTIVE);
	epti_report_status(vm);
}

/**
 * epti_claim_kpti_probe() - Rate-limit the VM's KPTI probes
 * @vcpu: the vCPU
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if a probe is due.  The next probe is then due at @vcpu's next revalidation.
 */
bool epti_claim_kpti_probe(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	lockdep_assert_held(&vm->lock);

	if (time_before(jiffies, vm->state.kpti_probe_time))
		return false;

	vm->state.kpti_probe_time = to_epti(vcpu)->detection.revalidation_time;
	return true;
}

/**
 * epti_record_guest_clears() - Record the result of a scan for VERW
 * @vm: the VM's state
 * @clears: whether the guest clears CPU buffers at every return to user mode
 *
 * Context: The caller holds vm->lock.
 */
void epti_record_guest_clears(struct epti_vm *vm, bool clears)
{
	lockdep_assert_held(&vm->lock);

	vm->state.guest_clears_buffers = clears;
}
