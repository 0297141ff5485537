// SPDX-License-Identifier: GPL-2.0
/*
 * Redirection of returns to user mode to the stubs.  The kernel view maps a patched,
 * execute-only copy of each page.  The unpatched view maps the original, and a vCPU in
 * it stays protected on the trap path.
 */
#include "epti.h"
#include "frames.h"
#include "guest_linux.h"
#include "patches.h"
#include "trampolines.h"
#include "vm.h"
#include "trace.h"

/* Returns the content of the copy that the kernel view executes in place of @gfn. */
static u8 *copy_text(struct epti_vm *vm, gfn_t gfn)
{
	struct epti_frame *frame = epti_find_frame(vm, gfn);
	struct page *page = frame->page[EPTI_VIEW_KERNEL];

	if (page)
		return frame->patched ? page_address(page) : NULL;

	page = epti_alloc_page(vm, &vm->frames.shadow_pages);
	if (!page || kvm_read_guest_page(vm->kvm, gfn, page_address(page), 0, PAGE_SIZE))
		return NULL;

	frame->patched = true;
	epti_replace_frame(vm, EPTI_VIEW_KERNEL, gfn, page, EPTI_X);
	return page_address(page);
}

/*
 * The pages of exit stubs.  Each has one slot for each site.  The jumps at the sites lead
 * to @entry, which is mapped at the address that each site requires.  It holds the stubs
 * if there is one group of vCPUs, and dispatchers otherwise.
 */
struct stub_pages {
	struct page *entry;
	struct page *groups[EPTI_MAX_GROUPS];
};

/* Build the code for the next site, whose jump leads to @address. */
static bool build_site_code(struct epti_vm *vm, const struct epti_site *site,
			    const struct stub_pages *pages, u64 address)
{
	const struct epti_area_layout *layout = &vm->trampolines.layout;
	struct epti_stub *stub = &vm->patches.exits[vm->patches.nr_exits];
	unsigned int offset = offset_in_page(address), group;
	u8 *code = page_address(pages->entry) + offset;

	if (vm->state.phase == EPTI_CLEARING)
		return epti_build_clearing_exit(stub, code, address, site);
	if (layout->groups.count == 1)
		return epti_build_exit(stub, code, address, site, layout->area_from_gs[0]);

	for (group = 0; group < layout->groups.count; group++) {
		if (!epti_build_exit(stub, page_address(pages->groups[group]) + offset,
				     EPTI_GROUP_STUBS + group * PAGE_SIZE + offset, site,
				     layout->area_from_gs[group]))
			return false;
	}
	return epti_build_dispatcher(code, address, &layout->groups, EPTI_GROUP_STUBS + offset);
}

static bool patch_site(struct kvm_vcpu *vcpu, const struct epti_site *scanned_site,
		       const struct stub_pages *pages)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_patches *patches = &vm->patches;
	unsigned int offset = patches->nr_exits * EPTI_EXIT_STUB_SIZE, i;
	u64 page_va = epti_get_exit_stub_page(EPTI_EXIT_STUBS, scanned_site->address);
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	u8 jump[EPTI_JUMP_LENGTH], *text_copy;
	struct epti_site site = *scanned_site;
	struct epti_walk walk;

	if (!site.verw && !vm->state.policy.mds_off_reason) {
		site.verw = true;
		site.verw_selector = epti_linux_get_data_selector(epti_get_syscall_cs(vcpu));
	}

	if (offset_in_page(site.address) > PAGE_SIZE - sizeof(jump) ||
	    !epti_build_jump(jump, site.address, page_va + offset) ||
	    !build_site_code(vm, &site, pages, page_va + offset))
		return false;

	/* Iterate in reverse, so that the last walk is that of the site's own page. */
	for (i = site.nr_pages; i--;) {
		if (!epti_track_source(vcpu, site.pages[i], &walk) || !walk.executable)
			return false;
	}

	/* Another vCPU may have written the pages before they were write-tracked. */
	if (!epti_site_valid(&space, scanned_site))
		return false;

	if (!epti_map_code(vcpu, page_va, pages->entry))
		return false;

	text_copy = copy_text(vm, gpa_to_gfn(walk.gpa));
	if (!text_copy)
		return false;

	memcpy(text_copy + offset_in_page(site.address), jump, sizeof(jump));
	patches->nr_exits++;
	trace_kvm_epti_patch(vcpu, site.address);
	return true;
}

static bool trap_cr3_load(struct kvm_vcpu *vcpu, u64 address)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_walk walk;
	u8 *text_copy;

	/* Another vCPU may have written the page before it was write-tracked. */
	if (!epti_track_source(vcpu, address, &walk) || !epti_is_cr3_load_at(&space, address))
		return false;

	text_copy = copy_text(vm, gpa_to_gfn(walk.gpa));
	if (!text_copy)
		return false;

	text_copy[offset_in_page(address)] = EPTI_INVALID_OPCODE;
	vm->patches.cr3_traps[vm->patches.nr_cr3_traps++] = address;
	return true;
}

/**
 * epti_patch_sites() - Build an exit stub for each site of a scan, and patch the site
 * @vcpu: the vCPU
 * @scan: the scan of the entry code
 *
 * An exit stub must not run on page tables that the entry code has loaded, which may
 * be untracked or lack the stubs.  So each CR3 load raises #UD, upon which the
 * patches are discarded.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_patch_sites(struct kvm_vcpu *vcpu, const struct epti_scan *scan)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	unsigned int nr_groups = vm->trampolines.layout.groups.count, i;
	struct stub_pages pages = { epti_alloc_page(vm, &vm->frames.shadow_pages) };
	unsigned int patched_returns = 0;

	lockdep_assert_held(&vm->lock);

	BUILD_BUG_ON(EPTI_MAX_SITES * EPTI_EXIT_STUB_SIZE > PAGE_SIZE);

	for (i = 0; i < scan->nr_cr3_loads; i++) {
		if (!trap_cr3_load(vcpu, scan->cr3_loads[i]))
			return;
	}

	for (i = 0; nr_groups > 1 && i < nr_groups; i++) {
		pages.groups[i] = epti_alloc_page(vm, &vm->frames.shadow_pages);
		if (!pages.groups[i] ||
		    !epti_map_code(vcpu, EPTI_GROUP_STUBS + i * PAGE_SIZE, pages.groups[i]))
			return;
	}

	for (i = 0; pages.entry && i < scan->nr_sites; i++) {
		if (patch_site(vcpu, &scan->sites[i], &pages))
			patched_returns |= BIT(scan->sites[i].kind);
	}

	if (scan->returns & ~patched_returns & EPTI_REQUIRED_RETURNS)
		epti_record_slow_returns(vm);
}

/**
 * epti_patch_clearing_sites() - Add a VERW to each site of a scan that has none
 * @vcpu: the vCPU
 * @scan: the scan of the entry code
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if every site clears the buffers.
 */
bool epti_patch_clearing_sites(struct kvm_vcpu *vcpu, const struct epti_scan *scan)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct stub_pages pages = { epti_alloc_page(vm, &vm->frames.shadow_pages) };
	unsigned int i;

	lockdep_assert_held(&vm->lock);

	for (i = 0; pages.entry && i < scan->nr_sites; i++) {
		if (!scan->sites[i].verw && !patch_site(vcpu, &scan->sites[i], &pages))
			return false;
	}
	return pages.entry;
}

/**
 * epti_is_within_patch() - Check for an address after the first byte of a site's jump
 * @vm: the VM's state
 * @rip: the guest-virtual address
 *
 * A vCPU may have stopped there before the site was patched.
 *
 * Context: The caller holds vm->lock.
 * Return: %true if only the guest's own text has an instruction at @rip.
 */
bool epti_is_within_patch(struct epti_vm *vm, u64 rip)
{
	unsigned int i;

	lockdep_assert_held(&vm->lock);

	for (i = 0; i < vm->patches.nr_exits; i++) {
		if (in_range64(rip, vm->patches.exits[i].guest_rip + 1, EPTI_JUMP_LENGTH - 1))
			return true;
	}
	return false;
}
