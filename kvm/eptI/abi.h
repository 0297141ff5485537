/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/* EPTI's ioctls, and the values of the epti_* stats.  They are stable: only append. */
#ifndef __KVM_EPTI_ABI_H
#define __KVM_EPTI_ABI_H

#include <linux/kvm.h>
#include <linux/types.h>

/* "EPTI", outside the range that KVM assigns.  KVM_CHECK_EXTENSION returns these bits. */
#define KVM_CAP_EPTI			0x45505449

#define KVM_EPTI_HOST_IOCTLS		(1 << 0)
#define KVM_EPTI_HOST_AFFECTED		(1 << 1)
#define KVM_EPTI_HOST_SUPPORTED		(1 << 2)
#define KVM_EPTI_HOST_VMFUNC		(1 << 3)
#define KVM_EPTI_HOST_MBEC		(1 << 4)
#define KVM_EPTI_HOST_MDS_AFFECTED	(1 << 5)
#define KVM_EPTI_HOST_MD_CLEAR		(1 << 6)
#define KVM_EPTI_HOST_NESTED		(1 << 7)
#define KVM_EPTI_HOST_OFFLOAD		(1 << 8)
#define KVM_EPTI_HOST_EXEMPTIONS	(1 << 9)

/*
 * Returns the leaf number in EAX and EDX.  EBX is for Meltdown and ECX for MDS,
 * each with the policy in bits 7:0, the state in 15:8, the reason in 23:16 and these flags.
 */
#define KVM_EPTI_CPUID_LEAF		0x45505449

#define KVM_EPTI_CPUID_OFFLOAD		(1 << 24)
#define KVM_EPTI_CPUID_MAY_EXEMPT	(1 << 25)
#define KVM_EPTI_CPUID_IS_EXEMPT	(1 << 26)

/*
 * A process requests exemption with its I/O permission bitmap.  Of the 16 ports from
 * KVM_EPTI_EXEMPT_PORT_BASE, it may access exactly those in the mask.  No PC device uses them.
 */
#define KVM_EPTI_EXEMPT_PORT_BASE	0x30
#define KVM_EPTI_EXEMPT_PORT_MASK	0x8484

/* The vulnerabilities that the CPU has, and that the guest's IA32_ARCH_CAPABILITIES denies. */
#define KVM_EPTI_OFFLOAD_MELTDOWN	(1 << 0)
#define KVM_EPTI_OFFLOAD_MDS		(1 << 1)

enum kvm_epti_policy {
	KVM_EPTI_POLICY_OFF = 0,
	KVM_EPTI_POLICY_AUTO = 1,
	KVM_EPTI_POLICY_REQUIRE = 2,
	KVM_EPTI_POLICY_FORCE = 3,
};

enum kvm_epti_mds {
	KVM_EPTI_MDS_OFF = 0,
	KVM_EPTI_MDS_AUTO = 1,
	KVM_EPTI_MDS_CLEAR = 2,
};

enum kvm_epti_exemptions {
	KVM_EPTI_EXEMPTIONS_DENY = 0,
	KVM_EPTI_EXEMPTIONS_ALLOW = 1,
	/* Only in the status: allowed, and a process has run exempt. */
	KVM_EPTI_EXEMPTIONS_IN_USE = 2,
};

enum kvm_epti_state {
	KVM_EPTI_STATE_UNKNOWN = 0,
	KVM_EPTI_STATE_PROTECTED = 1,
	KVM_EPTI_STATE_PROTECTED_SLOW = 2,
	KVM_EPTI_STATE_NOT_NEEDED = 3,
	KVM_EPTI_STATE_PENDING = 4,
	KVM_EPTI_STATE_BLOCKED = 5,
	KVM_EPTI_STATE_EXPOSED = 6,
};

enum kvm_epti_reason {
	KVM_EPTI_REASON_NONE = 0,

	/* Reason codes of an unprotected VM. */
	KVM_EPTI_REASON_POLICY_OFF = 1,
	KVM_EPTI_REASON_CPU_NOT_AFFECTED = 2,
	KVM_EPTI_REASON_GUEST_KPTI = 3,
	KVM_EPTI_REASON_HOST_UNSUPPORTED = 4,
	KVM_EPTI_REASON_GUEST_32BIT = 5,
	KVM_EPTI_REASON_GUEST_LA57 = 6,
	KVM_EPTI_REASON_KERNEL_IN_LOWER_HALF = 7,
	KVM_EPTI_REASON_KERNEL_ON_USER_PAGES = 8,
	KVM_EPTI_REASON_RECURSIVE_TABLES = 9,
	KVM_EPTI_REASON_UNTRACKABLE_WRITE = 10,
	KVM_EPTI_REASON_NO_ADDRESS_SPACE = 11,

	/* Reason codes of a VM on the trap path. */
	KVM_EPTI_REASON_TRAMPOLINES_OFF = 12,
	KVM_EPTI_REASON_LAYOUT_CHANGED = 13,
	KVM_EPTI_REASON_UNFAMILIAR_KERNEL = 14,
	KVM_EPTI_REASON_GUEST_SWITCHES_CR3 = 15,

	/* More reason codes of an unprotected VM. */
	KVM_EPTI_REASON_GUEST_WITHOUT_NX = 16,
	KVM_EPTI_REASON_CALL_GATES = 17,

	/* On the trap path, directly after an incoming migration. */
	KVM_EPTI_REASON_WARMING_UP = 18,

	/* Reason codes of a VM whose CPU buffers EPTI does not clear. */
	KVM_EPTI_REASON_NO_MICROCODE = 19,
	KVM_EPTI_REASON_GUEST_CLEARS = 20,

	/* Protection is slow: the host is a VM, so each VMFUNC may exit to its hypervisor. */
	KVM_EPTI_REASON_NESTED_HOST = 21,

	/* Reason codes of a VM that is blocked because of offload. */
	KVM_EPTI_REASON_OFFLOAD_VMX = 22,
	KVM_EPTI_REASON_OFFLOAD_UNCLEARED = 23,
};

enum kvm_epti_tracking {
	KVM_EPTI_TRACKING_NONE = 0,
	KVM_EPTI_TRACKING_CR3 = 1,
	KVM_EPTI_TRACKING_CR3_TARGET = 2,
	KVM_EPTI_TRACKING_ROOT = 3,
};

/* @mds is valid. */
#define KVM_EPTI_CONFIG_MDS		(1 << 0)
/* @exemptions is valid. */
#define KVM_EPTI_CONFIG_EXEMPTIONS	(1 << 1)

struct kvm_epti_config {
	__u32 flags;
	__u32 policy;
	__u32 mds;
	__u32 exemptions;
	__u32 reserved[4];
};

/* Return the first change after @sequence that is still in the log, if there is one. */
#define KVM_EPTI_STATUS_NEXT		(1 << 0)

struct kvm_epti_status {
	__u32 flags;
	__u32 policy;
	__u32 state;
	__u32 reason;
	__u32 tracking;
	__u32 mds_policy;
	__u32 mds_state;
	__u32 mds_reason;
	__u32 offload;
	__u32 exemptions;
	__u32 reserved[4];
	__u64 sequence;
};

struct kvm_epti_eventfd {
	__u32 flags;
	__s32 fd;
};

/* The predicted state of a vCPU's guest under KVM_EPTI_POLICY_REQUIRE. */
struct kvm_epti_prediction {
	__u32 flags;
	__u32 state;
	__u32 reason;
	__u32 reserved[5];
};

#define KVM_SET_EPTI_CONFIG	_IOW(KVMIO, 0xf8, struct kvm_epti_config)
#define KVM_GET_EPTI_STATUS	_IOWR(KVMIO, 0xf9, struct kvm_epti_status)
#define KVM_SET_EPTI_EVENTFD	_IOW(KVMIO, 0xfa, struct kvm_epti_eventfd)

/* A vCPU ioctl. */
#define KVM_PREDICT_EPTI_STATE	_IOWR(KVMIO, 0xfb, struct kvm_epti_prediction)

/* The KVM_EXIT_INTERNAL_ERROR suberror of a blocked VM.  data[0] is the reason. */
#define KVM_INTERNAL_ERROR_EPTI_BLOCKED	0x45505449

#endif
