// SPDX-License-Identifier: GPL-2.0
/* Installation of the trampolines, for the VM and for each vCPU. */
#include "epti.h"
#include "entries.h"
#include "fast_path.h"
#include "invalidate.h"
#include "patches.h"
#include "trampolines.h"

/**
 * epti_install_trampolines() - Build the stubs and patch the guest's returns to user
 *	mode
 * @vcpu: the vCPU
 * @scan: the scan of the entry code
 *
 * @vcpu must be in user mode.  Other vCPUs map their entry areas at their next VM
 * entry.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if the trampolines are installed.
 */
bool epti_install_trampolines(struct kvm_vcpu *vcpu, const struct epti_scan *scan)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vm *vm = epti->vm;

	lockdep_assert_held(&vm->lock);

	epti_update_kernel_gs(vcpu);
	if (!scan->nr_sites || !epti->area.kernel_gs)
		return false;

	epti_zap_shadow_state(vm);
	epti_plan_entry_areas(vcpu);

	if (epti_copy_top_l3(vcpu) && epti_map_entry_area(vcpu)) {
		epti_build_shadow_idt(vcpu);
		epti_patch_sites(vcpu, scan);
	}

	if (!vm->patches.nr_exits)
		epti_zap_shadow_state(vm);
	return vm->trampolines.installed;
}

/**
 * epti_sync_entry_area() - Map a vCPU's entry area, if the trampolines are installed
 * @vcpu: the vCPU
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %false if @vcpu must not run the patches, because it has stopped within one or
 *	   their stubs could not reach its entry area.
 */
bool epti_sync_entry_area(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vcpu_shadow *shadow = &epti->shadow;
	struct epti_vm *vm = epti->vm;

	lockdep_assert_held(&vm->lock);

	if (vcpu->epti.view)
		epti_update_kernel_gs(vcpu);

	if (shadow->area_gs && shadow->area_gs != epti->area.kernel_gs)
		epti_zap_shadow_state(vm);

	if (!vcpu->epti.view || !vm->trampolines.installed)
		return true;
	if (epti_is_within_patch(vm, kvm_rip_read(vcpu)))
		return false;
	if (vm->state.phase == EPTI_CLEARING)
		return true;

	if (!epti->halted_irqs_off && epti->area.kernel_gs && epti_has_top_l3_loaded(vcpu) &&
	    (shadow->area || epti_map_entry_area(vcpu)))
		return true;

	if (epti_in_user_mode(vcpu))
		epti_record_slow_returns(vm);
	return false;
}
