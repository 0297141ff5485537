/* SPDX-License-Identifier: GPL-2.0 */
/* Names of KVM's enum values, as the epti command prints them. */
#ifndef NAMES_H
#define NAMES_H

#include "../kvm/eptI/abi.h"

static const char *const meltdown_policy_names[] = {
	[KVM_EPTI_POLICY_OFF] = "off",
	[KVM_EPTI_POLICY_AUTO] = "auto",
	[KVM_EPTI_POLICY_REQUIRE] = "require",
	[KVM_EPTI_POLICY_FORCE] = "force",
};

static const char *const mds_policy_names[] = {
	[KVM_EPTI_MDS_OFF] = "off",
	[KVM_EPTI_MDS_AUTO] = "auto",
	[KVM_EPTI_MDS_CLEAR] = "clear",
};

static const char *const state_names[] = {
	[KVM_EPTI_STATE_UNKNOWN] = "unknown",
	[KVM_EPTI_STATE_PROTECTED] = "protected",
	[KVM_EPTI_STATE_PROTECTED_SLOW] = "protected-slow",
	[KVM_EPTI_STATE_NOT_NEEDED] = "not-needed",
	[KVM_EPTI_STATE_PENDING] = "pending",
	[KVM_EPTI_STATE_BLOCKED] = "blocked",
	[KVM_EPTI_STATE_EXPOSED] = "exposed",
};

static const char *const reason_names[] = {
	[KVM_EPTI_REASON_NONE] = "none",
	[KVM_EPTI_REASON_POLICY_OFF] = "policy-off",
	[KVM_EPTI_REASON_CPU_NOT_AFFECTED] = "cpu-not-affected",
	[KVM_EPTI_REASON_GUEST_KPTI] = "guest-kpti",
	[KVM_EPTI_REASON_HOST_UNSUPPORTED] = "host-unsupported",
	[KVM_EPTI_REASON_GUEST_32BIT] = "guest-32bit",
	[KVM_EPTI_REASON_GUEST_LA57] = "guest-la57",
	[KVM_EPTI_REASON_KERNEL_IN_LOWER_HALF] = "kernel-in-lower-half",
	[KVM_EPTI_REASON_KERNEL_ON_USER_PAGES] = "kernel-on-user-pages",
	[KVM_EPTI_REASON_RECURSIVE_TABLES] = "recursive-tables",
	[KVM_EPTI_REASON_UNTRACKABLE_WRITE] = "untrackable-write",
	[KVM_EPTI_REASON_NO_ADDRESS_SPACE] = "no-address-space",
	[KVM_EPTI_REASON_TRAMPOLINES_OFF] = "trampolines-off",
	[KVM_EPTI_REASON_LAYOUT_CHANGED] = "layout-changed",
	[KVM_EPTI_REASON_UNFAMILIAR_KERNEL] = "unfamiliar-kernel",
	[KVM_EPTI_REASON_GUEST_SWITCHES_CR3] = "guest-switches-cr3",
	[KVM_EPTI_REASON_GUEST_WITHOUT_NX] = "guest-without-nx",
	[KVM_EPTI_REASON_CALL_GATES] = "call-gates",
	[KVM_EPTI_REASON_WARMING_UP] = "warming-up",
	[KVM_EPTI_REASON_NO_MICROCODE] = "no-microcode",
	[KVM_EPTI_REASON_GUEST_CLEARS] = "guest-clears",
	[KVM_EPTI_REASON_NESTED_HOST] = "nested-host",
	[KVM_EPTI_REASON_OFFLOAD_VMX] = "offload-vmx",
	[KVM_EPTI_REASON_OFFLOAD_UNCLEARED] = "offload-uncleared",
};

#endif /* NAMES_H */
