// SPDX-License-Identifier: GPL-2.0
/* Which mitigations a host and a policy enable, and the state of one that is not enforced. */
#include "verdict.h"

/**
 * epti_get_meltdown_off_reason() - Check whether a VM gets protection from Meltdown
 * @meltdown: the Meltdown policy
 * @host_features: a mask of KVM_EPTI_HOST_* bits
 * @supported: whether the VM can have views
 *
 * Context: No lock is required.
 * Return: Why it gets none, or KVM_EPTI_REASON_NONE.
 */
enum kvm_epti_reason epti_get_meltdown_off_reason(enum kvm_epti_policy meltdown, int host_features,
						  bool supported)
{
	if (!(host_features & KVM_EPTI_HOST_AFFECTED) &&
	    (meltdown != KVM_EPTI_POLICY_FORCE || !supported))
		return KVM_EPTI_REASON_CPU_NOT_AFFECTED;
	if (meltdown == KVM_EPTI_POLICY_OFF)
		return KVM_EPTI_REASON_POLICY_OFF;
	return supported ? KVM_EPTI_REASON_NONE : KVM_EPTI_REASON_HOST_UNSUPPORTED;
}

/**
 * epti_get_mds_off_reason() - Check whether EPTI may clear the CPU buffers of a VM
 * @meltdown: the Meltdown policy
 * @mds: the MDS policy
 * @host_features: a mask of KVM_EPTI_HOST_* bits
 * @supported: whether the VM can have views
 *
 * Context: No lock is required.
 * Return: Why it may not, or KVM_EPTI_REASON_NONE.
 */
enum kvm_epti_reason epti_get_mds_off_reason(enum kvm_epti_policy meltdown, enum kvm_epti_mds mds,
					     int host_features, bool supported)
{
	bool can_clear = supported && (host_features & KVM_EPTI_HOST_MD_CLEAR);

	if (!(host_features & KVM_EPTI_HOST_MDS_AFFECTED) &&
	    (mds != KVM_EPTI_MDS_CLEAR || !can_clear))
		return KVM_EPTI_REASON_CPU_NOT_AFFECTED;
	/* Meltdown policy "off" also disables clearing, unless the MDS policy is "clear". */
	if (mds == KVM_EPTI_MDS_OFF ||
	    (mds == KVM_EPTI_MDS_AUTO && meltdown == KVM_EPTI_POLICY_OFF))
		return KVM_EPTI_REASON_POLICY_OFF;
	if (!(host_features & KVM_EPTI_HOST_MD_CLEAR))
		return KVM_EPTI_REASON_NO_MICROCODE;
	return supported ? KVM_EPTI_REASON_NONE : KVM_EPTI_REASON_HOST_UNSUPPORTED;
}

/**
 * epti_get_meltdown_off_state() - Get the Meltdown state of a VM that EPTI does not protect
 * @meltdown: the Meltdown policy
 * @reason: why it does not
 *
 * Context: No lock is required.
 * Return: The state.
 */
enum kvm_epti_state epti_get_meltdown_off_state(enum kvm_epti_policy meltdown,
						enum kvm_epti_reason reason)
{
	if (epti_is_meltdown_unaffected(reason))
		return KVM_EPTI_STATE_NOT_NEEDED;
	if (meltdown == KVM_EPTI_POLICY_REQUIRE)
		return KVM_EPTI_STATE_BLOCKED;
	return KVM_EPTI_STATE_EXPOSED;
}

/**
 * epti_get_mds_off_state() - Get the MDS state of a VM whose buffers EPTI does not clear
 * @reason: why it does not
 *
 * Context: No lock is required.
 * Return: The state.
 */
enum kvm_epti_state epti_get_mds_off_state(enum kvm_epti_reason reason)
{
	if (reason == KVM_EPTI_REASON_CPU_NOT_AFFECTED || reason == KVM_EPTI_REASON_GUEST_CLEARS)
		return KVM_EPTI_STATE_NOT_NEEDED;
	return KVM_EPTI_STATE_EXPOSED;
}
