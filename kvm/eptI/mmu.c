// SPDX-License-Identifier: GPL-2.0
/*
 * The views in the TDP MMU: their roots, and the overrides that its fault path
 * consults.  This is the only part of EPTI in kvm.ko.
 */
#include <linux/kvm_host.h>

#include "../mmu.h"
#include "../mmu/tdp_mmu.h"
#include "mmu_hooks.h"

struct kvm_epti_views {
	/*
	 * gfn -> override, for the kernel view and the user view.  An override that
	 * removes a permission is stored under mmu_lock.
	 */
	struct xarray overrides[2];
	bool executable;
	gfn_t window_gfn, window_pages;
};

DEFINE_STATIC_KEY_FALSE(kvm_epti_in_use);
EXPORT_SYMBOL_GPL(kvm_epti_in_use);

/* An override is EPTI_RWX bits, below the pfn of a private page if there is one. */
#define OVERRIDE_PFN_SHIFT	3

static kvm_pfn_t get_override_pfn(unsigned long override)
{
	return override >> OVERRIDE_PFN_SHIFT;
}

static struct xarray *get_overrides(struct kvm *kvm, enum epti_view view)
{
	return &kvm->arch.epti_views->overrides[view == EPTI_VIEW_USER];
}

static unsigned long load_override(struct kvm *kvm, enum epti_view view, gfn_t gfn)
{
	void *entry = xa_load(get_overrides(kvm, view), gfn);
	unsigned long override = xa_to_value(entry);

	if (!entry)
		return kvm_epti_get_default_access(kvm, view, gfn);
	if (view == EPTI_VIEW_UNPATCHED && (override & EPTI_RWX) == EPTI_X)
		return EPTI_R | EPTI_X;
	if (view == EPTI_VIEW_EXEMPT)
		return kvm_epti_get_default_access(kvm, view, gfn) & (override | EPTI_R | EPTI_X);
	return override;
}

/**
 * kvm_epti_views_supported() - Check whether KVM's MMU supports views
 *
 * Context: No lock is required.
 * Return: %true if the TDP MMU is enabled, and a remote TLB flush covers every root.
 */
bool kvm_epti_views_supported(void)
{
#if IS_ENABLED(CONFIG_HYPERV)
	/* Hyper-V's enlightened flush covers only the root that a vCPU has loaded. */
	if (kvm_x86_ops.flush_remote_tlbs)
		return false;
#endif
	return tdp_mmu_enabled;
}
EXPORT_SYMBOL_GPL(kvm_epti_views_supported);

/**
 * kvm_epti_create_views() - Allocate a VM's override tables
 * @kvm: the VM
 *
 * Context: The caller holds kvm->lock, or is creating the VM.
 * Return: 0, or -ENOMEM.
 */
int kvm_epti_create_views(struct kvm *kvm)
{
	struct kvm_epti_views *views = kzalloc(sizeof(*views), GFP_KERNEL_ACCOUNT);

	if (!views)
		return -ENOMEM;

	xa_init_flags(&views->overrides[0], XA_FLAGS_ACCOUNT);
	xa_init_flags(&views->overrides[1], XA_FLAGS_ACCOUNT);
	kvm->arch.epti_views = views;
	return 0;
}
EXPORT_SYMBOL_GPL(kvm_epti_create_views);

/**
 * kvm_epti_configure_views() - Set the views' execute control and window
 * @kvm: the VM
 * @executable: whether the kernel view can execute a frame that has no override
 * @window_gfn: the window's first frame
 * @window_pages: the window's size in pages
 *
 * There must be no override, and each vCPU must have KVM_REQ_EPTI_SYNC pending, upon
 * which it resets its MMU.  No zap is needed: @executable is part of the kernel view's
 * role, and no memslot covers @window_gfn.
 *
 * Context: The caller holds vm->lock.  Takes mmu_lock for write.
 */
void kvm_epti_configure_views(struct kvm *kvm, bool executable, gfn_t window_gfn,
			      gfn_t window_pages)
{
	struct kvm_epti_views *views = kvm->arch.epti_views;

	write_lock(&kvm->mmu_lock);
	/* Order the vCPU requests before these stores.  Pairs with __kvm_epti_faultin_pfn(). */
	smp_wmb();
	WRITE_ONCE(views->executable, executable);
	WRITE_ONCE(views->window_gfn, window_gfn);
	WRITE_ONCE(views->window_pages, window_pages);
	write_unlock(&kvm->mmu_lock);
}
EXPORT_SYMBOL_GPL(kvm_epti_configure_views);

/**
 * kvm_epti_destroy_views() - Unmap the views and free the override tables
 * @kvm: the VM
 *
 * This zaps every root, and flushes no TLB.
 *
 * Context: Only at VM destruction.  Takes mmu_lock for write.
 */
void kvm_epti_destroy_views(struct kvm *kvm)
{
	struct kvm_epti_views *views = kvm->arch.epti_views;

	/* The zap accesses the pages that it unmaps, so it must precede their release. */
	write_lock(&kvm->mmu_lock);
	kvm_tdp_mmu_zap_all(kvm);
	write_unlock(&kvm->mmu_lock);

	xa_destroy(&views->overrides[0]);
	xa_destroy(&views->overrides[1]);
	kfree(views);
}
EXPORT_SYMBOL_GPL(kvm_epti_destroy_views);

/* Without MBEC, the only way to stop user code in the kernel view is to stop all code. */
static u8 get_memslot_access(struct kvm *kvm, enum epti_view view)
{
	if (!epti_view_runs_user_code(view) && !READ_ONCE(kvm->arch.epti_views->executable))
		return EPTI_R | EPTI_W;
	return EPTI_RWX;
}

/**
 * kvm_epti_get_default_access() - Get a frame's permissions without its override
 * @kvm: the VM
 * @view: the view
 * @gfn: the guest frame number
 *
 * Context: No lock is required.
 * Return: A mask of EPTI_R, EPTI_W and EPTI_X.
 */
u8 kvm_epti_get_default_access(struct kvm *kvm, enum epti_view view, gfn_t gfn)
{
	struct kvm_epti_views *views = kvm->arch.epti_views;

	if (gfn - READ_ONCE(views->window_gfn) < READ_ONCE(views->window_pages))
		return 0;
	return get_memslot_access(kvm, view);
}
EXPORT_SYMBOL_GPL(kvm_epti_get_default_access);

/**
 * kvm_epti_get_access() - Get a frame's effective permissions
 * @kvm: the VM
 * @view: the view
 * @gfn: the guest frame number
 *
 * Context: No lock is required.
 * Return: A mask of EPTI_R, EPTI_W and EPTI_X.
 */
u8 kvm_epti_get_access(struct kvm *kvm, enum epti_view view, gfn_t gfn)
{
	return load_override(kvm, view, gfn) & EPTI_RWX;
}
EXPORT_SYMBOL_GPL(kvm_epti_get_access);

/**
 * kvm_epti_set_override() - Set a frame's mapping in one view
 * @kvm: the VM
 * @view: EPTI_VIEW_KERNEL or EPTI_VIEW_USER
 * @gfn: the guest frame number
 * @page: the private page, or NULL for guest memory
 * @access: a mask of EPTI_R, EPTI_W and EPTI_X
 *
 * On return, no vCPU can use the old mapping.  @page must stay allocated until the
 * views are destroyed, because an obsolete root may still map it.
 *
 * Context: The caller holds vm->lock.  May take mmu_lock for write.
 * Return: 0, or -ENOMEM.  Restoring the default cannot fail.
 */
int kvm_epti_set_override(struct kvm *kvm, enum epti_view view, gfn_t gfn, struct page *page,
			  u8 access)
{
	unsigned long new_override = (page ? page_to_pfn(page) << OVERRIDE_PFN_SHIFT : 0) | access;
	unsigned long old_override = load_override(kvm, view, gfn);
	struct xarray *overrides = get_overrides(kvm, view);
	void *entry = NULL;

	if (new_override == old_override)
		return 0;

	if (new_override != kvm_epti_get_default_access(kvm, view, gfn)) {
		if (xa_reserve(overrides, gfn, GFP_KERNEL_ACCOUNT))
			return -ENOMEM;
		entry = xa_mk_value(new_override);
	}
	kvm->stat.epti_overrides += !!entry - !!xa_load(overrides, gfn);

	/*
	 * Existing SPTEs stay valid if permissions are only added; a fault installs the
	 * new ones.
	 */
	if (get_override_pfn(new_override) == get_override_pfn(old_override) &&
	    (new_override & old_override) == old_override) {
		xa_store(overrides, gfn, entry, GFP_NOWAIT);
		return 0;
	}

	/* The zap may drop mmu_lock, and a fault must not change a present leaf's pfn. */
	write_lock(&kvm->mmu_lock);
	kvm_mmu_invalidate_begin(kvm);
	kvm_mmu_invalidate_range_add(kvm, gfn, gfn + 1);
	xa_store(overrides, gfn, entry, GFP_NOWAIT);
	if (kvm_tdp_mmu_zap_leafs(kvm, gfn, gfn + 1, false))
		kvm_flush_remote_tlbs(kvm);
	kvm_mmu_invalidate_end(kvm);
	write_unlock(&kvm->mmu_lock);
	return 0;
}
EXPORT_SYMBOL_GPL(kvm_epti_set_override);

/* In an EPT root, KVM's "user" permission is the read bit. */
static u8 access_to_acc(u8 access)
{
	return (access & EPTI_R ? ACC_USER_MASK : 0) |
	       (access & EPTI_W ? ACC_WRITE_MASK : 0) |
	       (access & EPTI_X ? ACC_EXEC_MASK : 0);
}

/**
 * __kvm_epti_get_root_role() - Get the root role of a vCPU's current view
 * @vcpu: the vCPU
 * @role: the role of KVM's ordinary root
 *
 * Context: @vcpu must be loaded.
 * Return: @role, adjusted for the view.
 */
union kvm_mmu_page_role __kvm_epti_get_root_role(struct kvm_vcpu *vcpu,
						 union kvm_mmu_page_role role)
{
	role.epti_view = vcpu->epti.view;
	/* Splitting a huge page makes the parts executable if the role allows it. */
	role.access = access_to_acc(get_memslot_access(vcpu->kvm, vcpu->epti.view));
	/* With A/D bits, each walk of a write-protected guest table would fault. */
	role.ad_disabled = true;
	return role;
}

/**
 * kvm_epti_init_spare_roots() - Initialize a vCPU without spare roots
 * @vcpu: the vCPU, whose hooks are disabled
 *
 * Context: No lock is required.
 */
void kvm_epti_init_spare_roots(struct kvm_vcpu *vcpu)
{
	enum epti_view view;

	for_each_epti_view(view)
		*epti_get_spare_root(vcpu, view) = INVALID_PAGE;
}
EXPORT_SYMBOL_GPL(kvm_epti_init_spare_roots);

/**
 * kvm_epti_reset_view() - Release a vCPU's roots, and select the view of its next load
 * @vcpu: the vCPU
 * @view: the view, or EPTI_VIEW_PLAIN for KVM's ordinary root
 *
 * Context: @vcpu must be loaded.  Takes mmu_lock.
 */
void kvm_epti_reset_view(struct kvm_vcpu *vcpu, enum epti_view view)
{
	vcpu->epti.view = view;
	kvm_mmu_reset_context(vcpu);
}
EXPORT_SYMBOL_GPL(kvm_epti_reset_view);

/**
 * kvm_epti_set_view() - Make another view the MMU's current one
 * @vcpu: the vCPU
 * @view: the view, which is not the current one
 *
 * The caller updates the VMCS.
 *
 * Context: @vcpu must be loaded.  Does not sleep.
 */
void kvm_epti_set_view(struct kvm_vcpu *vcpu, enum epti_view view)
{
	struct kvm_mmu *mmu = &vcpu->arch.root_mmu;

	/* Without a root, the spare roots may be obsolete; the next load replaces them. */
	if (VALID_PAGE(mmu->root.hpa)) {
		*epti_get_spare_root(vcpu, vcpu->epti.view) = mmu->root.hpa;
		mmu->root.hpa = *epti_get_spare_root(vcpu, view);
		*epti_get_spare_root(vcpu, view) = INVALID_PAGE;
	}

	vcpu->epti.view = view;
	mmu->root_role = __kvm_epti_get_root_role(vcpu, mmu->root_role);
}
EXPORT_SYMBOL_GPL(kvm_epti_set_view);

/**
 * __kvm_epti_put_spare_roots() - Release the roots of the views that a vCPU is not in
 * @vcpu: the vCPU
 *
 * Context: @vcpu must not be running.  Takes mmu_lock for read.
 */
void __kvm_epti_put_spare_roots(struct kvm_vcpu *vcpu)
{
	struct kvm *kvm = vcpu->kvm;
	enum epti_view view;

	for_each_epti_view(view) {
		hpa_t *root = epti_get_spare_root(vcpu, view);

		if (!VALID_PAGE(*root))
			continue;

		read_lock(&kvm->mmu_lock);
		kvm_tdp_mmu_put_root(kvm, root_to_sp(*root));
		read_unlock(&kvm->mmu_lock);
		*root = INVALID_PAGE;
	}
}

/**
 * __kvm_epti_load_spare_roots() - Acquire the roots of the views that a vCPU is not in
 * @vcpu: the vCPU
 *
 * The guest can switch views at any time, so a vCPU holds every root.  They become
 * obsolete together and the spare roots are acquired last, so an obsolete current root
 * reloads them all.
 *
 * Context: @vcpu must be loaded.  Takes mmu_lock for read.
 */
void __kvm_epti_load_spare_roots(struct kvm_vcpu *vcpu)
{
	enum epti_view current_view = vcpu->epti.view, view;

	__kvm_epti_put_spare_roots(vcpu);

	for_each_epti_view(view) {
		if (view == current_view)
			continue;

		kvm_epti_set_view(vcpu, view);
		kvm_tdp_mmu_alloc_root(vcpu);
		kvm_epti_set_view(vcpu, current_view);
	}
}

/*
 * Whether @override denies @fault, as after a prefetch or a race with a new override.  The
 * guest's retry exits to EPTI.
 */
static bool is_denied(struct kvm_page_fault *fault, unsigned long override)
{
	return !(override & (fault->exec ? EPTI_X : fault->write ? EPTI_W : EPTI_R));
}

/**
 * __kvm_epti_faultin_pfn() - Resolve a fault on a private page
 * @vcpu: the vCPU
 * @fault: the page fault
 *
 * Context: @vcpu must be loaded.  The caller holds kvm->srcu.
 * Return: RET_PF_INVALID if a memslot backs the page, or else the fault's RET_PF_*
 *	   result.
 */
int __kvm_epti_faultin_pfn(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault)
{
	unsigned long override = load_override(vcpu->kvm, vcpu->epti.view, fault->gfn);
	kvm_pfn_t pfn = get_override_pfn(override);

	if (is_denied(fault, override))
		return RET_PF_SPURIOUS;

	/* If the window has moved since the VM exit, its old frames must not be treated as MMIO. */
	smp_rmb();
	if (!fault->slot && kvm_test_request(KVM_REQ_EPTI_SYNC, vcpu))
		return RET_PF_RETRY;
	if (!pfn)
		return RET_PF_INVALID;

	get_page(pfn_to_page(pfn));
	fault->pfn = pfn;
	fault->mmu_seq = READ_ONCE(vcpu->kvm->mmu_invalidate_seq);
	fault->epti_private = true;
	return RET_PF_CONTINUE;
}

/* The largest mapping of @gfn that covers no override. */
static u8 get_max_mapping_level(struct xarray *overrides, gfn_t gfn, u8 level)
{
	for (; level > PG_LEVEL_4K; level--) {
		unsigned long first_gfn = gfn_round_for_level(gfn, level);

		if (!xa_find(overrides, &first_gfn, first_gfn + KVM_PAGES_PER_HPAGE(level) - 1,
			     XA_PRESENT))
			break;
	}
	return level;
}

/**
 * __kvm_epti_constrain_fault() - Limit a fault's permissions and page size to the
 *	overrides
 * @vcpu: the vCPU
 * @fault: the page fault
 *
 * Context: The caller holds mmu_lock for read.
 * Return: RET_PF_CONTINUE, RET_PF_RETRY or RET_PF_SPURIOUS.
 */
int __kvm_epti_constrain_fault(struct kvm_vcpu *vcpu, struct kvm_page_fault *fault)
{
	struct kvm_mmu_page *root = root_to_sp(vcpu->arch.mmu->root.hpa);
	enum epti_view view = vcpu->epti.view;
	struct kvm *kvm = vcpu->kvm;
	unsigned long override;

	lockdep_assert_held_read(&kvm->mmu_lock);

	override = load_override(kvm, view, fault->gfn);
	if (get_override_pfn(override) != (fault->epti_private ? fault->pfn : 0))
		return RET_PF_RETRY;

	/* Staleness has been checked only for frames in a memslot. */
	if (fault->epti_private && mmu_invalidate_retry_gfn(kvm, fault->mmu_seq, fault->gfn))
		return RET_PF_RETRY;

	/*
	 * A root that predates kvm_epti_configure_views() is reused if that change is
	 * reverted, so it must not get the current permissions.
	 */
	if (is_denied(fault, override) ||
	    root->role.access != access_to_acc(get_memslot_access(kvm, view)))
		return RET_PF_SPURIOUS;

	fault->epti_denied = ACC_ALL & ~access_to_acc(override);
	fault->max_level = get_max_mapping_level(get_overrides(kvm, view), fault->gfn,
						 fault->max_level);
	return RET_PF_CONTINUE;
}
