// SPDX-License-Identifier: GPL-2.0
/*
 * Offload: a guest that reads RDCL_NO or MDS_NO disables its own mitigation.  If the CPU
 * has that vulnerability, EPTI must protect the guest or block it, for the life of the VM.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include "epti.h"
#include "guest.h"
#include "lock.h"
#include "offload.h"
#include "state.h"

static u32 get_offload(struct kvm *kvm, u64 arch_capabilities)
{
	int host_features = kvm->stat.epti_host;
	u32 offload = 0;

	if ((arch_capabilities & ARCH_CAP_RDCL_NO) && (host_features & KVM_EPTI_HOST_AFFECTED))
		offload |= KVM_EPTI_OFFLOAD_MELTDOWN;
	if ((arch_capabilities & ARCH_CAP_MDS_NO) && (host_features & KVM_EPTI_HOST_MDS_AFFECTED))
		offload |= KVM_EPTI_OFFLOAD_MDS;
	return offload;
}

/**
 * epti_policy_covers_offload() - Check that a policy enables each offloaded mitigation
 * @policy: the policy
 *
 * Context: No lock is required.
 * Return: %true if a VM may have @policy.
 */
bool epti_policy_covers_offload(const struct epti_policy *policy)
{
	if ((policy->offload & KVM_EPTI_OFFLOAD_MELTDOWN) &&
	    (policy->meltdown < KVM_EPTI_POLICY_REQUIRE || policy->meltdown_off_reason))
		return false;

	return !(policy->offload & KVM_EPTI_OFFLOAD_MDS) ||
	       (policy->mds != KVM_EPTI_MDS_OFF && !policy->mds_off_reason);
}

static bool add_offload(struct epti_vm *vm, u32 offload)
{
	struct epti_policy policy;

	guard(epti_vm)(vm);

	policy = vm->state.policy;
	if (!(offload & ~policy.offload))
		return true;

	policy.offload |= offload;
	if ((offload & KVM_EPTI_OFFLOAD_MELTDOWN) && policy.meltdown == KVM_EPTI_POLICY_AUTO)
		policy.meltdown = KVM_EPTI_POLICY_REQUIRE;
	if (!epti_policy_covers_offload(&policy))
		return false;

	epti_apply_policy(vm, &policy);
	return true;
}

/**
 * epti_enforce_offload() - Check a write to IA32_ARCH_CAPABILITIES, and bind the policy to it
 * @vcpu: the vCPU
 * @msr: the MSR write, before KVM performs it
 *
 * Context: May take vm->lock.  The caller holds kvm->srcu.
 * Return: 0, or 1 if the value denies a vulnerability that the policy does not mitigate.
 */
int epti_enforce_offload(struct kvm_vcpu *vcpu, struct msr_data *msr)
{
	/* Pairs with epti_attach_vm(), whose caller may not have applied a policy yet. */
	struct epti_vm *vm = smp_load_acquire(&to_kvm_vmx(vcpu->kvm)->epti);
	u32 offload = get_offload(vcpu->kvm, msr->data);

	if (!msr->host_initiated || !offload || (vm && add_offload(vm, offload)))
		return 0;

	pr_info_ratelimited("PID %d: refused IA32_ARCH_CAPABILITIES %#llx: it hides a CPU vulnerability that EPTI does not mitigate for this VM\n",
			    vcpu->kvm->userspace_pid, msr->data);
	return 1;
}

/**
 * epti_block_offload_with_vmx() - Block a VM for which epti_offloads_with_vmx() is true
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_block_offload_with_vmx(struct epti_vm *vm)
{
	lockdep_assert_held(&vm->lock);

	if (vm->status.reason != KVM_EPTI_REASON_OFFLOAD_VMX)
		epti_deactivate(vm, KVM_EPTI_REASON_OFFLOAD_VMX);
}

/**
 * epti_predict_offload_block() - Check whether offload blocks a guest that "require" may not
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: The reason code, or KVM_EPTI_REASON_NONE.
 */
enum kvm_epti_reason epti_predict_offload_block(struct kvm_vcpu *vcpu)
{
	enum kvm_epti_reason reason;

	if (epti_offloads_with_vmx(vcpu))
		return KVM_EPTI_REASON_OFFLOAD_VMX;
	if (!(vcpu->kvm->stat.epti_offload & KVM_EPTI_OFFLOAD_MDS) || !epti_runs_os(vcpu))
		return KVM_EPTI_REASON_NONE;

	reason = epti_check_guest_mode(vcpu) ?: epti_check_guest_layout(vcpu);
	return reason && epti_entry_loads_cr3(vcpu) ? KVM_EPTI_REASON_OFFLOAD_UNCLEARED : reason;
}
