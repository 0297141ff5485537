// SPDX-License-Identifier: GPL-2.0
/*
 * The address space of the trampolines.  The kernel view maps a copy of the L3 table
 * under PML4[511] with additional entries.  The guest can read these entries, so they are
 * 1 GiB leaves: its page table walkers find no lower table to follow.
 */
#include "epti.h"
#include "frames.h"
#include "guest_linux.h"
#include "invalidate.h"
#include "shadow.h"
#include "trampolines.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"

#define LEAF_FLAGS	(EPTI_PTE_PRESENT | EPTI_PTE_ACCESSED | EPTI_PTE_LARGE | EPTI_PTE_GLOBAL)
#define AREA_FLAGS	(EPTI_PTE_WRITABLE | EPTI_PTE_DIRTY | EPTI_PTE_NX)

/*
 * The guest may have copied EPTI's entries to EFI's page table or into a hibernation
 * image, possibly with a different window.
 */
static bool entry_is_free(struct epti_vm *vm, unsigned int index)
{
	u64 entry;

	if (kvm_read_guest_page(vm->kvm, vm->trampolines.l3_gfn, &entry, index * sizeof(entry),
				sizeof(entry)))
		return false;

	return !(entry & EPTI_PTE_PRESENT) || ((entry & LEAF_FLAGS) == LEAF_FLAGS &&
					       !gfn_to_memslot(vm->kvm, epti_get_entry_gfn(entry)));
}

static gfn_t get_area_gib_gfn(struct epti_vm *vm, unsigned int gib_index)
{
	return vm->window.base_gfn + (1 + gib_index) * EPTI_GIB_PAGES;
}

static u64 get_private_entry(struct epti_vm *vm, unsigned int index)
{
	struct epti_trampolines *trampolines = &vm->trampolines;
	unsigned int i;

	if (index == EPTI_LINUX_CODE_ENTRY)
		return gfn_to_gpa(vm->window.base_gfn) | LEAF_FLAGS;
	if (index == EPTI_LINUX_ALIAS_ENTRY)
		return gfn_to_gpa(vm->window.base_gfn) | LEAF_FLAGS | AREA_FLAGS;

	for (i = 0; i < trampolines->nr_area_entries; i++) {
		if (trampolines->area_entries[i] == index)
			return gfn_to_gpa(get_area_gib_gfn(vm, i)) | LEAF_FLAGS | AREA_FLAGS;
	}
	return 0;
}

/**
 * epti_refresh_l3() - Update the L3 copy from the guest's table
 * @vm: the VM's state
 *
 * Entries are written one at a time, because other vCPUs may be walking the copy.  A
 * conflict with a guest entry discards the shadow state.
 *
 * Context: The caller holds vm->lock.
 */
void epti_refresh_l3(struct epti_vm *vm)
{
	struct epti_addr_space space = epti_get_physical_space(vm);
	struct epti_table l3 = { .space = &space, .gfn = vm->trampolines.l3_gfn };
	u64 *l3_copy = page_address(vm->trampolines.l3_copy);
	unsigned int index;

	lockdep_assert_held(&vm->lock);

	for (index = 0; index < EPTI_TABLE_ENTRIES; index++) {
		u64 entry = epti_read_table_entry(&l3, index),
			    private_entry = get_private_entry(vm, index);

		if (l3.unreadable || (private_entry && !entry_is_free(vm, index))) {
			epti_zap_shadow_state(vm);
			return;
		}
		WRITE_ONCE(l3_copy[index], private_entry ?: entry);
	}
	vm->trampolines.l3_checksum = epti_checksum_frame(vm, vm->trampolines.l3_gfn);
}

static bool map_in_both_views(struct kvm_vcpu *vcpu, u64 va, gfn_t gib_gfn, struct page *page,
			      u8 access, u64 flags)
{
	gfn_t gfn = gib_gfn + (va >> PAGE_SHIFT) % EPTI_GIB_PAGES;
	struct epti_vm *vm = to_epti_vm(vcpu);

	if (!epti_replace_frame(vm, EPTI_VIEW_KERNEL, gfn, page, access))
		return false;

	/* That phase has no use for the user view. */
	return vm->state.phase == EPTI_CLEARING ||
	       (epti_replace_frame(vm, EPTI_VIEW_USER, gfn, page, access) &&
		epti_map_shadow_page(vcpu, va, gfn, flags));
}

/**
 * epti_map_code() - Map a page of stubs in both views
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @page: the private page
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true on success.
 */
bool epti_map_code(struct kvm_vcpu *vcpu, u64 va, struct page *page)
{
	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	return map_in_both_views(vcpu, va, to_epti_vm(vcpu)->window.base_gfn, page, EPTI_R | EPTI_X,
				 EPTI_PTE_EXPOSURE(EPTI_EXPOSED_STUBS));
}

static bool map_writable(struct kvm_vcpu *vcpu, u64 va, gfn_t gib_gfn, struct page *page,
			 enum epti_exposure exposure)
{
	return map_in_both_views(vcpu, va, gib_gfn, page, EPTI_R | EPTI_W,
				 AREA_FLAGS | EPTI_PTE_EXPOSURE(exposure));
}

/**
 * epti_map_data() - Map a writable page in both views, under EPTI_LINUX_ALIAS_ENTRY
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @page: the private page
 * @exposure: the kind of data, for the audit
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true on success.
 */
bool epti_map_data(struct kvm_vcpu *vcpu, u64 va, struct page *page, enum epti_exposure exposure)
{
	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	return map_writable(vcpu, va, to_epti_vm(vcpu)->window.base_gfn, page, exposure);
}

/**
 * epti_track_source() - Make the shadow state depend on a kernel page's mapping and
 *	content
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @walk: receives the page walk
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if @va is a supervisor page that is now write-tracked.
 */
bool epti_track_source(struct kvm_vcpu *vcpu, u64 va, struct epti_walk *walk)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_frame *frame;

	lockdep_assert_held(&vm->lock);

	if (!epti_add_shadow_dep(vcpu, va, walk) || walk->user ||
	    epti_in_window(vm, gpa_to_gfn(walk->gpa)))
		return false;

	frame = epti_get_frame(vm, gpa_to_gfn(walk->gpa));
	if (!frame)
		return false;

	frame->is_source = true;
	epti_track_content(vm, frame);
	return true;
}

/**
 * epti_checksums_valid() - Compare the recorded checksums with guest memory
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 * Return: %true if the stubs' sources, the writable frames with an exec grant and the
 *	   top L3 table are unchanged.
 */
bool epti_checksums_valid(struct epti_vm *vm)
{
	struct epti_trampolines *trampolines = &vm->trampolines;
	struct epti_frame *frame;
	unsigned long gfn;

	lockdep_assert_held(&vm->lock);

	xa_for_each(&vm->frames.by_gfn, gfn, frame) {
		if (frame->has_checksum && frame->checksum != epti_checksum_frame(vm, gfn))
			return false;
	}
	return !trampolines->installed ||
	       trampolines->l3_checksum == epti_checksum_frame(vm, trampolines->l3_gfn);
}

static u64 get_top_pml4_entry(struct kvm_vcpu *vcpu)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_walk walk;

	epti_walk(&space, EPTI_CODE_BASE, &walk);
	return walk.entry[0];
}

/**
 * epti_has_top_l3_loaded() - Check whether a vCPU's page tables map the trampolines
 * @vcpu: the vCPU
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if its PML4[511] references the copied L3 table, writable and
 *	   executable.
 */
bool epti_has_top_l3_loaded(struct kvm_vcpu *vcpu)
{
	const u64 mask = EPTI_PTE_ADDRESS | EPTI_PTE_PRESENT | EPTI_PTE_WRITABLE | EPTI_PTE_NX;

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	return (get_top_pml4_entry(vcpu) & mask) ==
	       (gfn_to_gpa(to_epti_vm(vcpu)->trampolines.l3_gfn) | EPTI_PTE_PRESENT |
		EPTI_PTE_WRITABLE);
}

/**
 * epti_update_kernel_gs() - Record a vCPU's kernel GS base, if it can be determined
 * @vcpu: the vCPU
 *
 * In kernel mode with interrupts disabled, either GS base may be the process's.  The
 * other GS base is then the kernel's.  An offline CPU in MWAIT provides no other
 * information.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_update_kernel_gs(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	u64 gs_base = 0, inactive_gs_base = 0;

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	if (epti_in_user_mode(vcpu)) {
		kvm_get_msr(vcpu, MSR_KERNEL_GS_BASE, &gs_base);
	} else if (epti->area.in_kernel_gs || (vmx_get_rflags(vcpu) & X86_EFLAGS_IF)) {
		gs_base = vmx_get_segment_base(vcpu, VCPU_SREG_GS);
	} else if (!epti->area.kernel_gs) {
		kvm_get_msr(vcpu, MSR_KERNEL_GS_BASE, &inactive_gs_base);
		if (!epti_in_upper_half(inactive_gs_base))
			gs_base = vmx_get_segment_base(vcpu, VCPU_SREG_GS);
	}

	epti->area.in_kernel_gs = false;
	if (epti_in_upper_half(gs_base))
		epti->area.kernel_gs = gs_base;
}

/* Returns the index of the window's GiB that backs L3 entry @index, or -1. */
static int claim_area_entry(struct epti_vm *vm, unsigned int index)
{
	struct epti_trampolines *trampolines = &vm->trampolines;
	u64 *l3_copy = page_address(trampolines->l3_copy);
	int i;

	for (i = 0; i < trampolines->nr_area_entries; i++) {
		if (trampolines->area_entries[i] == index)
			return i;
	}
	if (i == EPTI_AREA_GIBS || !entry_is_free(vm, index))
		return -1;

	trampolines->area_entries[trampolines->nr_area_entries++] = index;
	WRITE_ONCE(l3_copy[index], get_private_entry(vm, index));
	return i;
}

/* With several groups, the dispatchers select this vCPU's stubs by its copy of the GS base. */
static bool has_valid_gs_copy(struct kvm_vcpu *vcpu)
{
	struct epti_groups *groups = &to_epti_vm(vcpu)->trampolines.layout.groups;
	struct epti_addr_space space = epti_get_addr_space(vcpu);

	return groups->count == 1 ||
	       epti_linux_is_gs_copy(&space, to_epti(vcpu)->area.kernel_gs, groups->gs_copy_offset);
}

static bool map_entry_area(struct kvm_vcpu *vcpu, u64 area)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vm *vm = epti->vm;
	int gib_index;

	if (!epti_linux_is_in_hole(area) || offset_in_page(area) != EPTI_AREA_OFFSET ||
	    !(vcpu->arch.efer & EFER_NX) || !has_valid_gs_copy(vcpu))
		return false;

	/* The PTE is in use if two vCPUs have the same GS base. */
	gib_index = epti_get_free_shadow_pte(vcpu, area) ?
	      claim_area_entry(vm, epti_get_entry_index(area, 1)) : -1;
	if (gib_index < 0)
		return false;

	/*
	 * The page outlives the shadow state: a vCPU may have exited in a stub just
	 * before a zap.
	 */
	if (!epti->area.page)
		epti->area.page = epti_alloc_page(vm, &vm->frames.vcpu_pages);

	return epti->area.page &&
	       map_writable(vcpu, area, get_area_gib_gfn(vm, gib_index), epti->area.page,
			    EPTI_EXPOSED_ENTRY_AREA) &&
	       epti_map_data(vcpu, epti_get_area_alias_va(vcpu), epti->area.page,
			     EPTI_EXPOSED_ENTRY_AREA);
}

/**
 * epti_map_entry_area() - Map a vCPU's entry area and its alias in both views
 * @vcpu: the vCPU, whose kernel GS base is known
 *
 * If that GS base was unknown when the stubs were built, a failure discards the shadow
 * state, so that the next layout includes the GS base.  Any other failure is permanent.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true on success.
 */
bool epti_map_entry_area(struct kvm_vcpu *vcpu)
{
	struct epti_vcpu *epti = to_epti(vcpu);
	struct epti_vm *vm = epti->vm;
	u64 area = epti_get_area_va(&vm->trampolines.layout, epti->area.kernel_gs);

	lockdep_assert_held(&vm->lock);

	if (epti->shadow.area_unavailable)
		return false;

	if (!map_entry_area(vcpu, area)) {
		if (epti->shadow.area_gs)
			epti->shadow.area_unavailable = true;
		else
			epti_zap_shadow_state(vm);
		return false;
	}

	epti_get_entry_area(epti)->self = area;
	epti->shadow.area = area;
	epti->shadow.area_gs = epti->area.kernel_gs;
	return true;
}

/**
 * epti_plan_entry_areas() - Choose the entry areas' addresses for every known GS base
 * @vcpu: the vCPU, whose kernel GS base is known
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_plan_entry_areas(struct kvm_vcpu *vcpu)
{
	struct epti_area_layout *layout = &to_epti_vm(vcpu)->trampolines.layout;
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	u64 own_gs = to_epti(vcpu)->area.kernel_gs;
	struct kvm_vcpu *other_vcpu;
	unsigned long i;

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	epti_add_gs_base(layout, own_gs);
	kvm_for_each_vcpu(i, other_vcpu, vcpu->kvm) {
		u64 gs = READ_ONCE(to_epti(other_vcpu)->area.kernel_gs);

		to_epti(other_vcpu)->shadow.area_gs = gs;
		if (gs)
			epti_add_gs_base(layout, gs);
	}

	epti_finish_area_layout(layout, &space, epti_get_lstar(vcpu), own_gs);
}

/**
 * epti_copy_top_l3() - Replace the L3 table under PML4[511] with a copy in the kernel
 *	view
 * @vcpu: the vCPU
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true on success.
 */
bool epti_copy_top_l3(struct kvm_vcpu *vcpu)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_trampolines *trampolines = &vm->trampolines;
	struct epti_frame *frame;

	lockdep_assert_held(&vm->lock);

	trampolines->l3_gfn = epti_get_entry_gfn(get_top_pml4_entry(vcpu));
	frame = epti_find_frame(vm, trampolines->l3_gfn);
	if (vm->state.phase == EPTI_ACTIVE && (!frame || !frame->l3_refcount))
		return false;
	if (!boot_cpu_has(X86_FEATURE_GBPAGES) || !epti_has_top_l3_loaded(vcpu) ||
	    epti_in_window(vm, trampolines->l3_gfn) ||
	    !entry_is_free(vm, EPTI_LINUX_CODE_ENTRY) || !entry_is_free(vm, EPTI_LINUX_ALIAS_ENTRY))
		return false;

	trampolines->l3_copy = epti_alloc_page(vm, &vm->frames.shadow_pages);
	if (!trampolines->l3_copy)
		return false;

	WRITE_ONCE(trampolines->installed, true);
	epti_refresh_l3(vm);
	return trampolines->installed &&
	       epti_replace_frame(vm, EPTI_VIEW_KERNEL, trampolines->l3_gfn, trampolines->l3_copy,
				  EPTI_R);
}
