/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The views, which kvm.ko exports to kvm-intel.ko.  A view is a TDP root that
 * maps the memslots, except where a frame has an override.  In a window of
 * guest-physical space it maps nothing else, not even as MMIO.
 */
#ifndef __KVM_EPTI_VIEWS_H
#define __KVM_EPTI_VIEWS_H

#include <linux/kvm_host.h>
#include <asm/vmx.h>

enum epti_view {
	EPTI_VIEW_PLAIN,
	EPTI_VIEW_KERNEL,
	EPTI_VIEW_USER,
	/* The kernel view, with the guest's own page in place of each execute-only override. */
	EPTI_VIEW_UNPATCHED,
	/*
	 * For exempt processes and their kernel code.  It maps and executes all of the guest's
	 * own pages, and write-protects what the kernel view does.
	 */
	EPTI_VIEW_EXEMPT,
	EPTI_NR_VIEWS,
};

#define for_each_epti_view(view) \
	for ((view) = EPTI_VIEW_KERNEL; (view) < EPTI_NR_VIEWS; (view)++)

/* The bits of an EPT entry, and of an EPT violation's qualification. */
#define EPTI_R		VMX_EPT_READABLE_MASK
#define EPTI_W		VMX_EPT_WRITABLE_MASK
#define EPTI_X		VMX_EPT_EXECUTABLE_MASK
#define EPTI_RWX	VMX_EPT_RWX_MASK

/* Counts the VMs that have a struct epti_vm.  At zero, each hook is a no-op instruction. */
DECLARE_STATIC_KEY_FALSE(kvm_epti_in_use);

/* The vCPU sets this at KVM_REQ_EPTI_SYNC, and clears it if the policy needs no views. */
static inline bool epti_enabled(struct kvm_vcpu *vcpu)
{
	return IS_ENABLED(CONFIG_KVM_INTEL_EPTI) && static_branch_unlikely(&kvm_epti_in_use) &&
	       vcpu->epti.enabled;
}

/* True also while the vCPU runs a nested guest, which has a separate root. */
static inline bool epti_has_views(struct kvm_vcpu *vcpu)
{
	return epti_enabled(vcpu) && vcpu->epti.view;
}

static inline bool epti_root_is_view(struct kvm_vcpu *vcpu)
{
	return epti_enabled(vcpu) && vcpu->arch.mmu->root_role.epti_view;
}

static inline bool epti_is_kernel_view(enum epti_view view)
{
	return view == EPTI_VIEW_KERNEL || view == EPTI_VIEW_UNPATCHED;
}

static inline bool epti_view_runs_user_code(enum epti_view view)
{
	return view == EPTI_VIEW_USER || view == EPTI_VIEW_EXEMPT;
}

/* INVALID_PAGE for the current view, whose root the MMU holds. */
static inline hpa_t *epti_get_spare_root(struct kvm_vcpu *vcpu, enum epti_view view)
{
	BUILD_BUG_ON(ARRAY_SIZE(vcpu->epti.spare_roots) != EPTI_NR_VIEWS - EPTI_VIEW_KERNEL);

	return &vcpu->epti.spare_roots[view - EPTI_VIEW_KERNEL];
}

bool kvm_epti_views_supported(void);
int kvm_epti_create_views(struct kvm *kvm);
void kvm_epti_configure_views(struct kvm *kvm, bool executable, gfn_t window_gfn,
			      gfn_t window_pages);
void kvm_epti_destroy_views(struct kvm *kvm);
u8 kvm_epti_get_default_access(struct kvm *kvm, enum epti_view view, gfn_t gfn);
u8 kvm_epti_get_access(struct kvm *kvm, enum epti_view view, gfn_t gfn);
int kvm_epti_set_override(struct kvm *kvm, enum epti_view view, gfn_t gfn, struct page *page,
			  u8 access);
void kvm_epti_init_spare_roots(struct kvm_vcpu *vcpu);
void kvm_epti_reset_view(struct kvm_vcpu *vcpu, enum epti_view view);
void kvm_epti_set_view(struct kvm_vcpu *vcpu, enum epti_view view);

#endif
