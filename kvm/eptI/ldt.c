// SPDX-License-Identifier: GPL-2.0
/*
 * The LDT in the user view.  KVM is not notified when an LDT is freed, so the guest's
 * own pages are never mapped there.  Each vCPU has a copy in EPTI's address range, and
 * the VMCS holds its address as LDTR's base, only while the vCPU is in guest mode.  No
 * instruction reads the base, and the next LLDT replaces it.
 */
#include "epti.h"
#include "frame_ring.h"
#include "frames.h"
#include "guest.h"
#include "ldt.h"
#include "lock.h"
#include "shadow.h"
#include "trampolines.h"
#include "vm.h"

#define LDT_SIZE	(EPTI_LDT_PAGES * PAGE_SIZE)

static u32 get_ldt_limit(void)
{
	return min_t(u32, vmcs_read32(GUEST_LDTR_LIMIT), LDT_SIZE - 1);
}

/**
 * epti_is_in_ldt() - Check whether an EPT violation may be the CPU's access to the LDT
 * @vcpu: the vCPU
 * @va: the guest-virtual address of the violation
 *
 * Context: @vcpu must be loaded.
 * Return: %true if @va is in the guest's LDT, and the CPU was not using the copy.
 */
bool epti_is_in_ldt(struct kvm_vcpu *vcpu, u64 va)
{
	enum epti_ldt_mode mode = to_epti(vcpu)->ldt.mode;
	struct kvm_segment ldt;

	vmx_get_segment(vcpu, &ldt, VCPU_SREG_LDTR);
	return !ldt.unusable && va - ldt.base <= get_ldt_limit() &&
	       (mode == EPTI_LDT_GUEST || mode == EPTI_LDT_OBSOLETE);
}

/* Returns whether every frame of the LDT at @base is write-tracked. */
static bool track_ldt(struct kvm_vcpu *vcpu, u64 base, u32 limit)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	bool may_track = epti_ring_accepts_frames(vm, EPTI_RING_LDT);
	struct epti_walk walk;
	u64 offset;

	for (offset = 0; offset <= offset_in_page(base) + limit; offset += PAGE_SIZE) {
		if (!epti_walk(&space, base + offset, &walk))
			return false;

		if (epti_ring_has_frame(vm, EPTI_RING_LDT, gpa_to_gfn(walk.gpa)))
			continue;
		if (!may_track || !epti_add_ring_frame(vm, EPTI_RING_LDT, gpa_to_gfn(walk.gpa)))
			return false;
	}
	return true;
}

/* The PML4 entry of the kernel's entry point is present for every process. */
static u64 get_copy_base(struct kvm_vcpu *vcpu)
{
	const u64 l3_range = BIT_ULL(epti_get_entry_shift(0));

	BUILD_BUG_ON(KVM_MAX_VCPUS * LDT_SIZE > SZ_256M);

	return round_down(epti_get_entry_point(vcpu), l3_range) + EPTI_LDT_COPIES % l3_range +
	       vcpu->vcpu_idx * LDT_SIZE;
}

/* Map the pages of the copy, and fill them.  A part that does not translate stays zero. */
static bool fill_copy(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vcpu *epti = to_epti(vcpu);
	u64 offset;

	epti->shadow.ldt_ptes = epti_get_free_shadow_pte(vcpu, epti->ldt.copy_base);
	if (!epti->shadow.ldt_ptes)
		return false;

	for (offset = 0; offset <= epti->ldt.limit; offset += PAGE_SIZE) {
		struct page **page = &epti->ldt.pages[offset / PAGE_SIZE];

		if (!*page)
			*page = epti_alloc_page(epti->vm, &epti->vm->frames.vcpu_pages);
		if (!*page || !epti_map_data(vcpu, epti->ldt.copy_base + offset, *page,
					     EPTI_EXPOSED_LDT_COPY))
			return false;

		epti_read_virtual(&space, epti->ldt.guest_base + offset, page_address(*page),
				  min(PAGE_SIZE, epti->ldt.limit + 1 - offset));
	}
	return true;
}

/* Another vCPU may keep a stale TLB entry for the copy, so its pages are cleared too. */
static void unmap_copy(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	unsigned int i;

	for (i = 0; i <= epti->ldt.limit / PAGE_SIZE && epti->ldt.pages[i]; i++) {
		clear_page(page_address(epti->ldt.pages[i]));
		if (epti->shadow.ldt_ptes)
			epti_clear_shadow_pte(epti->vm, &epti->shadow.ldt_ptes[i]);
		vmx_flush_tlb_gva(vcpu, epti->ldt.copy_base + i * PAGE_SIZE);
	}
	epti->shadow.ldt_ptes = NULL;
	epti->ldt.mode = EPTI_LDT_GUEST;
}

/**
 * epti_copy_ldt() - Make the CPU use a copy of the guest's LDT
 * @vcpu: the vCPU, whose CPU uses the guest's LDT
 * @allow_step: whether a copy for one instruction is sufficient
 *
 * The copy stays in use if the LDT's frames can be write-tracked, and if the kernel view
 * maps it too.  Otherwise the monitor trap flag limits it to one instruction.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true on success.
 */
bool epti_copy_ldt(struct kvm_vcpu *vcpu, bool allow_step)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	bool is_persistent;

	lockdep_assert_held(&epti->vm->lock);

	if (epti->ldt.mode)
		unmap_copy(vcpu);

	epti->ldt.guest_base = vmx_get_segment_base(vcpu, VCPU_SREG_LDTR);
	epti->ldt.limit = get_ldt_limit();
	epti->ldt.copy_base = get_copy_base(vcpu);

	is_persistent = epti->shadow.area && epti->kernel_view == EPTI_VIEW_KERNEL &&
			epti->ldt.copy_base - EPTI_LDT_COPIES < SZ_256M &&
			track_ldt(vcpu, epti->ldt.guest_base, epti->ldt.limit);
	if (!is_persistent && !allow_step)
		return false;

	if (!fill_copy(vcpu)) {
		unmap_copy(vcpu);
		return false;
	}

	epti->ldt.mode = is_persistent ? EPTI_LDT_COPY : EPTI_LDT_STEP;
	return true;
}

/**
 * epti_discard_ldt_copy() - Make the CPU use the guest's LDT from the next VM entry on
 * @vcpu: the vCPU
 *
 * Context: @vcpu must be loaded, and outside guest mode.
 */
void epti_discard_ldt_copy(struct kvm_vcpu *vcpu)
{
	if (to_epti(vcpu)->ldt.mode)
		to_epti(vcpu)->ldt.mode = EPTI_LDT_OBSOLETE;
}

static bool is_copy_usable(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	/* A null LLDT may keep the base, and KVM's emulator or the VMM may have loaded LDTR. */
	if ((vmcs_read32(GUEST_LDTR_AR_BYTES) & VMX_AR_UNUSABLE_MASK) ||
	    vmcs_readl(GUEST_LDTR_BASE) != epti->ldt.guest_base ||
	    get_ldt_limit() != epti->ldt.limit)
		return false;
	if (epti->ldt.mode == EPTI_LDT_STEP)
		return vcpu->epti.view == EPTI_VIEW_USER;
	return epti->ldt.mode == EPTI_LDT_COPY && epti->kernel_view == EPTI_VIEW_KERNEL;
}

/**
 * epti_sync_ldt_copy() - Unmap a vCPU's LDT copy if the next VM entry cannot use it
 * @vcpu: the vCPU, whose view has been selected
 *
 * Context: May take vm->lock.  @vcpu must be loaded.
 */
void epti_sync_ldt_copy(struct kvm_vcpu *vcpu)
{
	if (is_copy_usable(vcpu))
		return;

	guard(epti_vm)(to_epti_vm(vcpu));
	unmap_copy(vcpu);
}

/**
 * epti_load_ldt_copy() - Point LDTR at the copy
 * @vcpu: the vCPU, for which epti_uses_ldt_copy() is true
 *
 * Context: Directly before a VM entry, with interrupts disabled.
 */
void epti_load_ldt_copy(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);

	vmcs_writel(GUEST_LDTR_BASE, epti->ldt.copy_base);
	if (epti->ldt.mode == EPTI_LDT_STEP)
		exec_controls_setbit(to_vmx(vcpu), CPU_BASED_MONITOR_TRAP_FLAG);
}

/**
 * epti_unload_ldt_copy() - Restore the guest's LDTR
 * @vcpu: the vCPU, for which epti_uses_ldt_copy() is true
 *
 * Context: After a VM exit or a failed VM entry, before KVM reads LDTR.
 */
void epti_unload_ldt_copy(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	bool stepped = epti->ldt.mode == EPTI_LDT_STEP;

	if (vmcs_readl(GUEST_LDTR_BASE) == epti->ldt.copy_base)
		vmcs_writel(GUEST_LDTR_BASE, epti->ldt.guest_base);
	else
		epti->ldt.mode = EPTI_LDT_OBSOLETE;

	if (stepped) {
		exec_controls_clearbit(to_vmx(vcpu), CPU_BASED_MONITOR_TRAP_FLAG);
		epti->ldt.mode = EPTI_LDT_STEPPED;
	}
}
