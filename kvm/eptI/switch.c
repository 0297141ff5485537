// SPDX-License-Identifier: GPL-2.0
/* A vCPU's EPT pointers, and KVM's switches between its views. */
#include "../mmu.h"
#include "epti.h"
#include "switch.h"
#include "vm.h"

static u64 make_eptp(struct kvm_vcpu *vcpu, enum epti_view view)
{
	struct kvm_mmu *mmu = vcpu->arch.mmu;
	hpa_t root = view == vcpu->epti.view ? mmu->root.hpa : *epti_get_spare_root(vcpu, view);

	return construct_eptp(vcpu, root, mmu->root_role.level);
}

static void update_eptp_list(struct epti_vcpu *epti)
{
	epti->eptp_list[EPTI_EPTP_KERNEL] = epti->eptps[epti->kernel_view];
	epti->eptp_list[EPTI_EPTP_USER] = epti->eptps[EPTI_VIEW_USER];
}

/**
 * epti_fill_eptp_list() - Record the views' EPT pointers, and update the EPTP list
 * @vcpu: the vCPU
 *
 * KVM calls this at each root load, so the list never references a freed root.
 *
 * Context: @vcpu must be loaded.
 */
void epti_fill_eptp_list(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	enum epti_view view;

	for_each_epti_view(view)
		epti->eptps[view] = make_eptp(vcpu, view);
	update_eptp_list(epti);
}

/**
 * epti_flush_spare_roots() - Flush the TLB entries of the views that a vCPU is not in
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded.
 */
void epti_flush_spare_roots(struct kvm_vcpu *vcpu)
{
	enum epti_view view;

	for_each_epti_view(view) {
		if (view != vcpu->epti.view)
			ept_sync_context(make_eptp(vcpu, view));
	}
}

/**
 * epti_switch_view() - Make the next VM entry use another view
 * @vcpu: the vCPU
 * @view: the view, which is not the current one
 *
 * This does nothing if a request is pending that will abort that entry.
 *
 * Context: @vcpu must be loaded.
 */
void epti_switch_view(struct kvm_vcpu *vcpu, enum epti_view view)
{
	/* KVM checks only whether the current root is obsolete, and a spare one may be newer. */
	if (kvm_test_request(KVM_REQ_MMU_FREE_OBSOLETE_ROOTS, vcpu))
		return;

	kvm_epti_set_view(vcpu, view);

	if (VALID_PAGE(vcpu->arch.mmu->root.hpa))
		vmcs_write64(EPT_POINTER, to_epti(vcpu)->eptps[view]);
}

/**
 * epti_bypass_patches() - Run a vCPU on the guest's own text until it returns to user
 *	mode
 * @vcpu: the vCPU, in kernel mode
 *
 * That return takes the trap path.  EPTI_CLEARING has none, so there the vCPU runs one
 * instruction.  No other vCPU is affected.
 *
 * Context: @vcpu must be loaded.
 */
void epti_bypass_patches(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	++vcpu->stat.epti_bypasses;
	epti->step_requested = epti_clears_only(epti);
	if (vcpu->epti.view != EPTI_VIEW_UNPATCHED)
		epti_switch_view(vcpu, EPTI_VIEW_UNPATCHED);
}

/**
 * epti_end_step() - Undo epti_finish_entry()'s monitor trap flag
 * @vcpu: the vCPU, in EPTI_MODE_CLEAR
 *
 * Context: After a VM exit or a failed VM entry.
 */
void epti_end_step(struct kvm_vcpu *vcpu)
{
	/* The instruction may have ended within a patch. */
	if (vcpu->epti.view == EPTI_VIEW_UNPATCHED)
		epti_set_needs_sync(to_epti(vcpu));

	to_epti(vcpu)->step_requested = false;
	exec_controls_clearbit(to_vmx(vcpu), CPU_BASED_MONITOR_TRAP_FLAG);
}

/**
 * epti_set_patches_enabled() - Select the view in which a vCPU runs the kernel
 * @vcpu: the vCPU
 * @enable: %true for the kernel view, or %false for the unpatched view
 *
 * Context: @vcpu must be loaded.
 */
void epti_set_patches_enabled(struct kvm_vcpu *vcpu, bool enable)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	epti->kernel_view = enable ? EPTI_VIEW_KERNEL : EPTI_VIEW_UNPATCHED;
	update_eptp_list(epti);
	if (enable)
		return;

	/* The entry area can become reachable without a request, so check at each entry. */
	epti_set_needs_sync(epti);
	if (vcpu->epti.view == EPTI_VIEW_KERNEL)
		epti_switch_view(vcpu, EPTI_VIEW_UNPATCHED);
}
