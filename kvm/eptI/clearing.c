// SPDX-License-Identifier: GPL-2.0
/*
 * The MDS mitigation of a guest that has KPTI.  Nothing has to be hidden from such a guest's
 * processes, so they run in the kernel view, in which each exit site leads to a VERW.
 */
#include "epti.h"
#include "clearing.h"
#include "entries.h"
#include "guest.h"
#include "patches.h"
#include "snapshot.h"
#include "state.h"
#include "trampolines.h"
#include "verw.h"
#include "vm.h"

static struct epti_addr_space get_kernel_space(struct kvm_vcpu *vcpu, u64 entry_point)
{
	struct epti_addr_space user_space = epti_get_addr_space(vcpu);

	return epti_get_kernel_space(&user_space, entry_point);
}

static bool calls_verw(struct kvm_vcpu *vcpu)
{
	struct epti_verw_search *search __free(kfree) =
		kmalloc(sizeof(*search), GFP_KERNEL_ACCOUNT);
	u64 entry_point = is_long_mode(vcpu) ? 0 : vmcs_readl(GUEST_SYSENTER_EIP);
	struct epti_addr_space space;

	if (!search) {
		epti_record_oom(to_epti_vm(vcpu));
		return false;
	}

	entry_point = entry_point ?: epti_get_entry_point(vcpu);
	space = get_kernel_space(vcpu, entry_point);
	return epti_find_verw(search, &space, entry_point);
}

static bool guest_clears_buffers(struct kvm_vcpu *vcpu, const struct epti_scan *scan)
{
	const struct epti_policy *policy = &to_epti_vm(vcpu)->state.policy;
	enum epti_site_clearing sites = scan ? epti_check_site_clearing(scan) :
					       EPTI_SITES_LACK_VERW;

	if (sites != EPTI_SITES_LACK_VERW)
		return sites == EPTI_ALL_RETURNS_CLEAR;

	/* The search is slow, so skip it if the guest gets a VERW whatever the result. */
	if (scan && (epti_policy_forces_clearing(policy) ||
		     (!scan->switches_cr3 && !policy->meltdown_off_reason)))
		return false;
	return !policy->mds_off_reason && calls_verw(vcpu);
}

/**
 * epti_check_guest_clearing() - Record whether the guest clears the CPU buffers itself
 * @vcpu: the vCPU, in user mode
 * @scan: the scan of the entry code, or NULL for an unsupported guest
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_check_guest_clearing(struct kvm_vcpu *vcpu, const struct epti_scan *scan)
{
	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	epti_record_guest_clears(to_epti_vm(vcpu), guest_clears_buffers(vcpu, scan));
}

/* See epti_intercepts_fetch_faults() and finish_clearing_entry(). */
static bool has_required_intercepts(struct kvm_vcpu *vcpu)
{
	return (vcpu->arch.efer & EFER_NX) && !vmx_need_pf_intercept(vcpu) &&
	       (pin_controls_get(to_vmx(vcpu)) & PIN_BASED_VIRTUAL_NMIS);
}

/* No trap path covers a return that the scan has missed, so each kind must have a site. */
static bool patch_exits(struct kvm_vcpu *vcpu)
{
	struct epti_scan *scan __free(kvfree) = kvzalloc(sizeof(*scan), GFP_KERNEL_ACCOUNT);
	struct epti_addr_space space = get_kernel_space(vcpu, epti_get_entry_point(vcpu));

	if (!scan) {
		epti_record_oom(to_epti_vm(vcpu));
		return false;
	}

	epti_add_entry_points(vcpu, scan, true);
	epti_scan_run(scan, &space);
	return epti_sites_cover_returns(scan) && epti_copy_top_l3(vcpu) &&
	       epti_patch_clearing_sites(vcpu, scan);
}

/**
 * epti_start_clearing() - Replace the protection of a guest with KPTI by a VERW at each exit
 * @vcpu: the vCPU, in user mode
 *
 * The exit sites run on the process's page tables, so the stubs are mapped in those.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true on success.  Otherwise the caller must leave EPTI_CLEARING.
 */
bool epti_start_clearing(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);

	lockdep_assert_held(&vm->lock);

	epti_enter_clearing(vm);
	return vm->use_trampolines && has_required_intercepts(vcpu) && patch_exits(vcpu);
}
