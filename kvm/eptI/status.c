// SPDX-License-Identifier: GPL-2.0
/* A VM's status: its statistics, and a log of status changes for the VMM. */
#include <linux/eventfd.h>

#include "epti.h"
#include "status.h"
#include "verdict.h"
#include "vm.h"
#include "trace.h"

#define LOG_CAPACITY	64

struct mitigation_status {
	u8 policy, state, reason;
};

struct status_change {
	struct mitigation_status meltdown, mds;
	u8 tracking, offload, exemptions;
};

/* Change number kvm->stat.epti_sequence is the current status. */
struct epti_log {
	spinlock_t lock;	/* protects the other fields for readers; writers are serialized */
	struct eventfd_ctx *eventfd;
	struct status_change changes[LOG_CAPACITY];
};

static struct epti_log *get_log(struct kvm *kvm)
{
	return to_kvm_vmx(kvm)->epti_log;
}

/**
 * epti_create_log() - Allocate a VM's status log
 * @kvm: the VM
 *
 * Context: VM creation.
 * Return: 0, or -ENOMEM.
 */
int epti_create_log(struct kvm *kvm)
{
	struct epti_log *log = kzalloc(sizeof(*log), GFP_KERNEL_ACCOUNT);

	if (!log)
		return -ENOMEM;

	spin_lock_init(&log->lock);
	to_kvm_vmx(kvm)->epti_log = log;
	return 0;
}

/**
 * epti_destroy_log() - Free a VM's status log and release its eventfd
 * @kvm: the VM
 *
 * Context: VM destruction.
 */
void epti_destroy_log(struct kvm *kvm)
{
	epti_set_eventfd(kvm, -1);
	kfree(get_log(kvm));
}

static void publish_change(struct kvm *kvm, struct status_change change)
{
	struct kvm_vm_stat *stat = &kvm->stat;
	struct epti_log *log = get_log(kvm);

	if (!memcmp(&change, &log->changes[stat->epti_sequence % LOG_CAPACITY], sizeof(change)))
		return;

	spin_lock(&log->lock);
	stat->epti_policy = change.meltdown.policy;
	stat->epti_state = change.meltdown.state;
	stat->epti_reason = change.meltdown.reason;
	stat->epti_mds_policy = change.mds.policy;
	stat->epti_mds_state = change.mds.state;
	stat->epti_mds_reason = change.mds.reason;
	stat->epti_tracking = change.tracking;
	stat->epti_offload = change.offload;
	stat->epti_exemptions = change.exemptions;
	log->changes[++stat->epti_sequence % LOG_CAPACITY] = change;

	trace_kvm_epti_state(kvm);
	if (log->eventfd)
		eventfd_signal(log->eventfd);
	spin_unlock(&log->lock);
}

/**
 * epti_set_reason() - Set why the VM is inactive or on the trap path
 * @vm: the VM's state
 * @reason: the reason code
 *
 * Context: The caller holds vm->lock.
 */
void epti_set_reason(struct epti_vm *vm, enum kvm_epti_reason reason)
{
	lockdep_assert_held(&vm->lock);

	WRITE_ONCE(vm->status.reason, reason);
}

/**
 * epti_set_exemptions_used() - Set whether a process of this guest kernel has run exempt
 * @vm: the VM's state
 * @used: the new value
 *
 * Context: The caller holds vm->lock.
 */
void epti_set_exemptions_used(struct epti_vm *vm, bool used)
{
	lockdep_assert_held(&vm->lock);

	WRITE_ONCE(vm->status.exemptions_used, used);
}

/* A guest with offload may run without views only if it has been seen to protect itself. */
static bool offload_blocks(const struct epti_policy *policy, enum kvm_epti_reason reason)
{
	return policy->offload && reason != KVM_EPTI_REASON_GUEST_KPTI &&
	       reason != KVM_EPTI_REASON_GUEST_CLEARS;
}

/**
 * epti_policy_blocks() - Check whether a policy stops an unprotected guest
 * @policy: the policy
 * @reason: the reason code
 *
 * Context: No lock is required.
 * Return: %true if the VM must not run when EPTI is inactive for @reason.
 */
bool epti_policy_blocks(const struct epti_policy *policy, enum kvm_epti_reason reason)
{
	return offload_blocks(policy, reason) ||
	       (policy->meltdown == KVM_EPTI_POLICY_REQUIRE &&
		!epti_is_meltdown_unaffected(policy->meltdown_off_reason ?: reason));
}

static struct mitigation_status get_meltdown_off_status(const struct epti_policy *policy,
							enum kvm_epti_reason reason)
{
	return (struct mitigation_status){
		policy->meltdown, epti_get_meltdown_off_state(policy->meltdown, reason), reason,
	};
}

static struct mitigation_status get_mds_off_status(const struct epti_policy *policy,
						   enum kvm_epti_reason reason)
{
	return (struct mitigation_status){ policy->mds, epti_get_mds_off_state(reason), reason };
}

/**
 * epti_report_detached() - Publish the status of a VM that has no struct epti_vm
 * @kvm: the VM
 * @policy: the policy
 *
 * Context: The caller holds kvm->lock, or is creating the VM.
 */
void epti_report_detached(struct kvm *kvm, const struct epti_policy *policy)
{
	epti_assert_policy_locked(kvm);

	publish_change(kvm, (struct status_change){
		get_meltdown_off_status(policy, policy->meltdown_off_reason),
		get_mds_off_status(policy, policy->mds_off_reason),
		.exemptions = policy->exemptions,
	});
}

/* The status of a mitigation that the views enforce under @policy. */
static struct mitigation_status get_enforced_status(struct epti_vm *vm, u8 policy)
{
	if (vm->state.phase == EPTI_CLEARING && vm->trampolines.installed)
		return (struct mitigation_status){ policy, KVM_EPTI_STATE_PROTECTED };
	if (!vm->detection.user_code_ran)
		return (struct mitigation_status){ policy, KVM_EPTI_STATE_PENDING };
	if (vm->trampolines.has_slow_returns)
		return (struct mitigation_status){
			policy, KVM_EPTI_STATE_PROTECTED_SLOW,
			vm->detection.switches_cr3 ? KVM_EPTI_REASON_GUEST_SWITCHES_CR3 :
						     KVM_EPTI_REASON_UNFAMILIAR_KERNEL,
		};
	if (vm->patches.nr_exits && (vm->kvm->stat.epti_host & KVM_EPTI_HOST_NESTED))
		return (struct mitigation_status){
			policy, KVM_EPTI_STATE_PROTECTED_SLOW, KVM_EPTI_REASON_NESTED_HOST,
		};
	if (vm->patches.nr_exits)
		return (struct mitigation_status){ policy, KVM_EPTI_STATE_PROTECTED };
	return (struct mitigation_status){
		policy, KVM_EPTI_STATE_PROTECTED_SLOW, vm->status.reason,
	};
}

/**
 * epti_report_status() - Publish a VM's status, if it has changed
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_report_status(struct epti_vm *vm)
{
	struct epti_policy *policy = &vm->state.policy;
	enum kvm_epti_reason meltdown_off_reason = policy->meltdown_off_reason;
	enum kvm_epti_reason mds_off_reason = policy->mds_off_reason;
	struct status_change change;

	lockdep_assert_held(&vm->lock);

	vm->kvm->stat.epti_tracked_pages = vm->tracking.nr_pml4s;
	vm->kvm->stat.epti_patched_sites = vm->patches.nr_exits;

	if (vm->state.phase == EPTI_INACTIVE) {
		/* While KPTI is unconfirmed, no user code has run in the views either. */
		if (!meltdown_off_reason && !vm->detection.kpti_unconfirmed)
			meltdown_off_reason = vm->status.reason;
		if (!mds_off_reason && vm->status.reason == KVM_EPTI_REASON_GUEST_KPTI &&
		    vm->state.guest_clears_buffers)
			mds_off_reason = KVM_EPTI_REASON_GUEST_CLEARS;
		mds_off_reason = mds_off_reason ?: vm->status.reason;
	} else if (vm->state.phase == EPTI_CLEARING) {
		meltdown_off_reason = meltdown_off_reason ?: KVM_EPTI_REASON_GUEST_KPTI;
	}

	change = (struct status_change){
		meltdown_off_reason ? get_meltdown_off_status(policy, meltdown_off_reason) :
			get_enforced_status(vm, policy->meltdown),
		mds_off_reason ? get_mds_off_status(policy, mds_off_reason) :
			get_enforced_status(vm, policy->mds),
		vm->tracking.mode, policy->offload,
		vm->status.exemptions_used ? KVM_EPTI_EXEMPTIONS_IN_USE : policy->exemptions,
	};

	/* The Meltdown state shows that the VM is blocked, whichever mitigation it lacks. */
	if (vm->state.phase == EPTI_INACTIVE && offload_blocks(policy, vm->status.reason)) {
		change.meltdown.state = KVM_EPTI_STATE_BLOCKED;
		change.meltdown.reason = vm->status.reason;
		if (policy->offload & KVM_EPTI_OFFLOAD_MDS)
			change.mds.state = KVM_EPTI_STATE_BLOCKED;
	}
	publish_change(vm->kvm, change);
}

/**
 * epti_read_status() - Read the current status, or a logged one
 * @kvm: the VM
 * @status: @status->flags and @status->sequence are inputs; the other fields are outputs
 *
 * Context: Takes the log's spinlock.
 */
void epti_read_status(struct kvm *kvm, struct kvm_epti_status *status)
{
	struct epti_log *log = get_log(kvm);
	struct status_change *change;
	u64 sequence;

	spin_lock(&log->lock);
	sequence = kvm->stat.epti_sequence;
	if ((status->flags & KVM_EPTI_STATUS_NEXT) && status->sequence < sequence)
		sequence -= min_t(u64, sequence - status->sequence, LOG_CAPACITY) - 1;

	change = &log->changes[sequence % LOG_CAPACITY];
	*status = (struct kvm_epti_status){
		.flags = status->flags, .sequence = sequence, .tracking = change->tracking,
		.policy = change->meltdown.policy, .mds_policy = change->mds.policy,
		.state = change->meltdown.state, .mds_state = change->mds.state,
		.reason = change->meltdown.reason, .mds_reason = change->mds.reason,
		.offload = change->offload, .exemptions = change->exemptions,
	};
	spin_unlock(&log->lock);
}

/**
 * epti_set_eventfd() - Set the eventfd that signals status changes
 * @kvm: the VM
 * @fd: the eventfd, or -1 for none
 *
 * Context: Takes the log's spinlock.
 * Return: 0, or the error of eventfd_ctx_fdget().
 */
int epti_set_eventfd(struct kvm *kvm, int fd)
{
	struct eventfd_ctx *eventfd = fd == -1 ? NULL : eventfd_ctx_fdget(fd);
	struct epti_log *log = get_log(kvm);

	if (IS_ERR(eventfd))
		return PTR_ERR(eventfd);

	spin_lock(&log->lock);
	kvm->stat.epti_managed = !!eventfd;
	swap(log->eventfd, eventfd);
	spin_unlock(&log->lock);

	if (eventfd)
		eventfd_ctx_put(eventfd);
	return 0;
}
