// SPDX-License-Identifier: GPL-2.0
/* The VMM's ioctls, and policy changes. */
#include "epti.h"
#include "guest.h"
#include "kpti.h"
#include "lock.h"
#include "main.h"
#include "offload.h"
#include "params.h"
#include "state.h"
#include "status.h"
#include "verdict.h"

static int apply_policy(struct epti_vm *vm, struct epti_policy *policy)
{
	guard(epti_vm)(vm);

	policy->offload = vm->state.policy.offload;
	if (!epti_policy_covers_offload(policy))
		return -EPERM;

	epti_apply_policy(vm, policy);
	return 0;
}

/* On return, no vCPU runs the guest under the old policy.  A failure changes nothing. */
static int set_policy(struct kvm *kvm, enum kvm_epti_policy meltdown, enum kvm_epti_mds mds,
		      enum kvm_epti_exemptions exemptions)
{
	struct epti_vm *vm = to_kvm_vmx(kvm)->epti;
	bool supported = epti_vm_supported(kvm);
	int host_features = kvm->stat.epti_host;
	struct epti_policy policy = {
		.meltdown = meltdown, .mds = mds, .exemptions = exemptions,
		.meltdown_off_reason =
			epti_get_meltdown_off_reason(meltdown, host_features, supported),
		.mds_off_reason = epti_get_mds_off_reason(meltdown, mds, host_features, supported),
	};
	int srcu_index, r;

	if (!vm && !epti_policy_needs_views(&policy) &&
	    !epti_policy_blocks(&policy, policy.meltdown_off_reason)) {
		epti_report_detached(kvm, &policy);
		return 0;
	}

	vm = vm ?: epti_attach_vm(kvm);
	if (IS_ERR(vm))
		return PTR_ERR(vm);

	srcu_index = srcu_read_lock(&kvm->srcu);
	r = apply_policy(vm, &policy);
	srcu_read_unlock(&kvm->srcu, srcu_index);
	return r;
}

static bool is_config_valid(const struct kvm_epti_config *config)
{
	bool has_exemptions = config->flags & KVM_EPTI_CONFIG_EXEMPTIONS;
	bool has_mds = config->flags & KVM_EPTI_CONFIG_MDS;

	return !(config->flags & ~(KVM_EPTI_CONFIG_MDS | KVM_EPTI_CONFIG_EXEMPTIONS)) &&
	       config->policy <= KVM_EPTI_POLICY_FORCE &&
	       config->mds <= (has_mds ? KVM_EPTI_MDS_CLEAR : 0) &&
	       config->exemptions <= (has_exemptions ? KVM_EPTI_EXEMPTIONS_ALLOW : 0) &&
	       !memchr_inv(config->reserved, 0, sizeof(config->reserved));
}

static int ioctl_set_config(struct kvm *kvm, void __user *argp)
{
	struct kvm_epti_status current_status = {};
	struct kvm_epti_config config;
	u32 exemptions;

	if (copy_from_user(&config, argp, sizeof(config)))
		return -EFAULT;
	if (!is_config_valid(&config))
		return -EINVAL;

	guard(mutex)(&kvm->lock);

	epti_read_status(kvm, &current_status);
	exemptions = min_t(u32, current_status.exemptions, KVM_EPTI_EXEMPTIONS_ALLOW);
	if (!(config.flags & KVM_EPTI_CONFIG_MDS))
		config.mds = current_status.mds_policy;
	if (!(config.flags & KVM_EPTI_CONFIG_EXEMPTIONS))
		config.exemptions = exemptions;

	if (config.policy == current_status.policy && config.mds == current_status.mds_policy &&
	    config.exemptions == exemptions)
		return 0;
	return set_policy(kvm, config.policy, config.mds, config.exemptions);
}

static int ioctl_get_status(struct kvm *kvm, void __user *argp)
{
	struct kvm_epti_status status;

	if (copy_from_user(&status, argp, sizeof(status)))
		return -EFAULT;
	if (status.flags & ~KVM_EPTI_STATUS_NEXT)
		return -EINVAL;

	epti_read_status(kvm, &status);
	return copy_to_user(argp, &status, sizeof(status)) ? -EFAULT : 0;
}

static int ioctl_set_eventfd(struct kvm *kvm, void __user *argp)
{
	struct kvm_epti_eventfd eventfd;

	if (copy_from_user(&eventfd, argp, sizeof(eventfd)))
		return -EFAULT;

	return eventfd.flags ? -EINVAL : epti_set_eventfd(kvm, eventfd.fd);
}

/* For a vCPU in kernel mode, the only available KPTI test is whether the entry code loads CR3. */
static enum kvm_epti_state predict_state(struct kvm_vcpu *vcpu, u32 *reason)
{
	struct kvm *kvm = vcpu->kvm;
	enum epti_kpti kpti;

	*reason = epti_predict_offload_block(vcpu);
	if (*reason)
		return KVM_EPTI_STATE_BLOCKED;

	*reason = epti_get_meltdown_off_reason(KVM_EPTI_POLICY_REQUIRE, kvm->stat.epti_host,
					       epti_vm_supported(kvm));
	if (*reason == KVM_EPTI_REASON_CPU_NOT_AFFECTED)
		return KVM_EPTI_STATE_NOT_NEEDED;
	if (*reason)
		return KVM_EPTI_STATE_BLOCKED;
	if (is_guest_mode(vcpu) || !epti_runs_os(vcpu))
		return KVM_EPTI_STATE_PENDING;
	if (!epti_in_user_mode(vcpu) && epti_entry_loads_cr3(vcpu))
		return KVM_EPTI_STATE_PENDING;

	kpti = epti_in_user_mode(vcpu) ? epti_check_guest_kpti(vcpu) : EPTI_KPTI_OFF;
	if (kpti == EPTI_KPTI_ON) {
		*reason = KVM_EPTI_REASON_GUEST_KPTI;
		return KVM_EPTI_STATE_NOT_NEEDED;
	}
	if (kpti == EPTI_KPTI_UNCONFIRMED)
		return KVM_EPTI_STATE_PENDING;

	*reason = epti_check_guest_mode(vcpu) ?: epti_check_guest_layout(vcpu);
	return *reason ? KVM_EPTI_STATE_BLOCKED : KVM_EPTI_STATE_PROTECTED;
}

/**
 * epti_predict_state() - Handle KVM_PREDICT_EPTI_STATE
 * @vcpu: the vCPU
 * @argp: the argument in user memory
 *
 * Context: @vcpu must be loaded.  Takes kvm->srcu.
 * Return: 0, -EFAULT or -EINVAL.
 */
int epti_predict_state(struct kvm_vcpu *vcpu, void __user *argp)
{
	struct kvm_epti_prediction prediction;

	if (copy_from_user(&prediction, argp, sizeof(prediction)))
		return -EFAULT;
	if (prediction.flags || memchr_inv(prediction.reserved, 0, sizeof(prediction.reserved)))
		return -EINVAL;

	kvm_vcpu_srcu_read_lock(vcpu);
	prediction.state = predict_state(vcpu, &prediction.reason);
	kvm_vcpu_srcu_read_unlock(vcpu);
	return copy_to_user(argp, &prediction, sizeof(prediction)) ? -EFAULT : 0;
}

/**
 * epti_vm_ioctl() - Handle EPTI's VM ioctls
 * @kvm: the VM
 * @ioctl: the ioctl number
 * @argp: the argument in user memory
 *
 * Context: May take kvm->lock and vm->lock.
 * Return: 0, or a negative error code.
 */
int epti_vm_ioctl(struct kvm *kvm, unsigned int ioctl, void __user *argp)
{
	switch (ioctl) {
	case KVM_SET_EPTI_CONFIG:
		return ioctl_set_config(kvm, argp);
	case KVM_GET_EPTI_STATUS:
		return ioctl_get_status(kvm, argp);
	case KVM_SET_EPTI_EVENTFD:
		return ioctl_set_eventfd(kvm, argp);
	default:
		return -ENOTTY;
	}
}

/**
 * epti_vm_init() - Apply the module's default policy to a new VM
 * @kvm: the VM
 *
 * Context: VM creation.
 * Return: 0, or -ENOMEM.
 */
int epti_vm_init(struct kvm *kvm)
{
	struct epti_params params = epti_get_params();
	int r = epti_create_log(kvm);

	if (r)
		return r;

	kvm->stat.epti_host = epti_get_host_features();
	r = set_policy(kvm, params.meltdown, params.mds, params.exemptions);
	if (r)
		epti_destroy_log(kvm);
	return r;
}
