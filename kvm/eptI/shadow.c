// SPDX-License-Identifier: GPL-2.0
/*
 * The user view's upper half.  A hidden L3 table is absent from the view until an
 * address under it has to translate.  It is then replaced by shadow tables, in which
 * every other entry references the guard frame: a kernel entry must exit to KVM, not
 * fault in the guest.
 */
#include "epti.h"
#include "frames.h"
#include "shadow.h"
#include "vm.h"
#include "walk_deps.h"
#include "window.h"

#define SHARED_PAGES	256
#define PAGES_PER_VCPU	16

/* A process chooses these ranges, and must not be able to exhaust the shadow pages. */
#define MAX_FAULT_RANGES	16

/* Accessed and dirty, because the CPU cannot write these tables. */
#define ENTRY_FLAGS	(EPTI_PTE_PRESENT | EPTI_PTE_ACCESSED | EPTI_PTE_DIRTY)
#define TABLE_FLAGS	(ENTRY_FLAGS | EPTI_PTE_WRITABLE | EPTI_PTE_USER)

static unsigned int get_page_limit(struct epti_vm *vm)
{
	return SHARED_PAGES + PAGES_PER_VCPU * vm->kvm->created_vcpus;
}

/* Returns the frame of a zeroed, read-only page that only the user view maps, or 0. */
static gfn_t alloc_shadow_page(struct epti_vm *vm)
{
	gfn_t gfn = epti_get_guard_gfn(vm) + 1 + vm->shadow.nr_pages;
	struct page *page;

	if (vm->shadow.nr_pages >= get_page_limit(vm)) {
		/* The callers hold pointers into shadow pages, so defer the zap. */
		vm->shadow.limit_reached = true;
		epti_request_sync(vm);
		return 0;
	}

	page = epti_alloc_page(vm, &vm->frames.shadow_pages);
	if (!page || !epti_replace_frame(vm, EPTI_VIEW_USER, gfn, page, EPTI_R))
		return 0;

	vm->shadow.nr_pages++;
	return gfn;
}

static void *get_shadow_page(struct epti_vm *vm, gfn_t gfn)
{
	return page_address(epti_find_frame(vm, gfn)->page[EPTI_VIEW_USER]);
}

/* The PTE of an absent page is 0, which has no address that L1TF could use. */
static bool is_unused_entry(struct epti_vm *vm, u64 entry)
{
	return !entry || epti_get_entry_gfn(entry) == epti_get_guard_gfn(vm);
}

static u64 make_guard_entry(struct epti_vm *vm)
{
	return gfn_to_gpa(epti_get_guard_gfn(vm)) | TABLE_FLAGS;
}

static u64 get_user_bit(u64 entry)
{
	return entry & EPTI_PTE_PRESENT ? entry & EPTI_PTE_USER : 0;
}

/* Write-track the page table at which @walk ends, for entries that become user-accessible. */
static struct epti_frame *mirror_table(struct epti_vm *vm, const struct epti_walk *walk)
{
	struct epti_frame *frame = epti_get_frame(vm, gpa_to_gfn(walk->entry_gpa[EPTI_LEVELS - 1]));

	if (frame) {
		frame->is_mirrored = true;
		epti_update_frame(vm, frame);
	}
	return frame;
}

/*
 * The CPU checks a leaf's U/S bit before it accesses the guard frame, and under SMAP
 * each value faults at one privilege level.  So each leaf copies the guest's U/S bit.
 */
static void fill_leaf_table(struct kvm_vcpu *vcpu, u64 va, gfn_t gfn)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	u64 *table = get_shadow_page(vm, gfn);
	struct epti_frame *frame;
	struct epti_walk walk;
	u64 user_bit = EPTI_PTE_USER;
	int i;

	epti_walk(&space, va, &walk);
	for (i = 0; i < min(walk.depth, EPTI_LEVELS - 1); i++)
		user_bit &= get_user_bit(walk.entry[i]);

	/* Read the guest's table into the shadow page, and keep only each entry's U/S bit. */
	memset64(table, EPTI_PTE_PRESENT | user_bit, EPTI_TABLE_ENTRIES);
	frame = walk.depth == EPTI_LEVELS ? mirror_table(vm, &walk) : NULL;
	if (frame)
		kvm_read_guest_page(vm->kvm, frame->gfn, table, 0, PAGE_SIZE);

	for (i = 0; i < EPTI_TABLE_ENTRIES; i++)
		table[i] = (make_guard_entry(vm) & ~EPTI_PTE_USER) |
			   (user_bit & get_user_bit(table[i]));
}

static void fill_with_guard(struct epti_vm *vm, u64 *table)
{
	memset64(table, make_guard_entry(vm), EPTI_TABLE_ENTRIES);
}

static u64 *get_shadow_l3(struct kvm_vcpu *vcpu, u64 va)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_frame *frame;
	struct epti_walk walk;
	struct page *page;

	epti_walk(&space, va, &walk);
	frame = epti_find_frame(vm, epti_get_entry_gfn(walk.entry[0]));
	if (!epti_in_upper_half(va) || !(walk.entry[0] & EPTI_PTE_PRESENT) || !frame ||
	    !frame->l3_refcount)
		return NULL;

	if (!frame->page[EPTI_VIEW_USER]) {
		page = epti_alloc_page(vm, &vm->frames.shadow_pages);
		if (!page)
			return NULL;
		fill_with_guard(vm, page_address(page));
		frame->l3_base = round_down(va, BIT_ULL(epti_get_entry_shift(0)));
		epti_replace_frame(vm, EPTI_VIEW_USER, frame->gfn, page, EPTI_R);
	}
	return page_address(frame->page[EPTI_VIEW_USER]);
}

/* Returns the leaf entry for @va, creating the tables above it. */
static u64 *get_leaf_entry(struct kvm_vcpu *vcpu, u64 va)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	u64 *table = get_shadow_l3(vcpu, va);
	int depth;

	for (depth = 1; table && depth < EPTI_LEVELS - 1; depth++) {
		u64 *entry = &table[epti_get_entry_index(va, depth)];

		if (is_unused_entry(vm, *entry)) {
			gfn_t gfn = alloc_shadow_page(vm);

			if (!gfn)
				return NULL;

			if (depth == EPTI_LEVELS - 2)
				fill_leaf_table(vcpu, va, gfn);
			else
				fill_with_guard(vm, get_shadow_page(vm, gfn));
			/* Other vCPUs walk these tables as they change. */
			smp_store_release(entry, gfn_to_gpa(gfn) | TABLE_FLAGS);
		}
		table = get_shadow_page(vm, epti_get_entry_gfn(*entry));
	}
	return table ? &table[epti_get_entry_index(va, depth)] : NULL;
}

/**
 * epti_get_free_shadow_pte() - Get an unused shadow PTE, creating the tables above it
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: The PTE for @va, or NULL if @va is mapped already or the tables cannot be
 *	   created.
 */
u64 *epti_get_free_shadow_pte(struct kvm_vcpu *vcpu, u64 va)
{
	u64 *entry = get_leaf_entry(vcpu, va);

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	return entry && is_unused_entry(to_epti_vm(vcpu), *entry) ? entry : NULL;
}

/**
 * epti_set_shadow_pte() - Write an unused shadow PTE
 * @vm: the VM's state
 * @entry: the shadow PTE
 * @gfn: the guest frame number
 * @flags: additional EPTI_PTE_* bits
 *
 * The PTE is global, because all processes share the upper half.  No TLB flush is needed:
 * the EPT does not map the guard frame, so no CPU has cached a walk to it.
 *
 * Context: The caller holds vm->lock.
 */
void epti_set_shadow_pte(struct epti_vm *vm, u64 *entry, gfn_t gfn, u64 flags)
{
	lockdep_assert_held(&vm->lock);

	WRITE_ONCE(*entry, gfn_to_gpa(gfn) | ENTRY_FLAGS | EPTI_PTE_GLOBAL | flags);
}

/**
 * epti_clear_shadow_pte() - Make the shadow PTE of a supervisor page unused
 * @vm: the VM's state
 * @entry: the shadow PTE
 *
 * This flushes no TLB, so the page's content must be safe to expose.
 *
 * Context: The caller holds vm->lock.
 */
void epti_clear_shadow_pte(struct epti_vm *vm, u64 *entry)
{
	lockdep_assert_held(&vm->lock);

	WRITE_ONCE(*entry, make_guard_entry(vm) & ~EPTI_PTE_USER);
}

/**
 * epti_map_shadow_page() - Map a frame in the shadow tables
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @gfn: the guest frame number
 * @flags: additional EPTI_PTE_* bits
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %true if @va now translates to @gfn.
 */
bool epti_map_shadow_page(struct kvm_vcpu *vcpu, u64 va, gfn_t gfn, u64 flags)
{
	u64 *entry = get_leaf_entry(vcpu, va);

	lockdep_assert_held(&to_epti_vm(vcpu)->lock);

	if (entry && is_unused_entry(to_epti_vm(vcpu), *entry))
		epti_set_shadow_pte(to_epti_vm(vcpu), entry, gfn, flags);
	return entry && epti_get_entry_gfn(*entry) == gfn;
}

/**
 * epti_write_shadow() - Expose data on otherwise empty shadow pages
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 * @data: the bytes to write
 * @length: the length in bytes
 * @exposure: the kind of data, for the audit
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 * Return: %false if a page cannot be allocated, or if a guest page such as the GDT's is
 *	   mapped in the range.
 */
bool epti_write_shadow(struct kvm_vcpu *vcpu, u64 va, const void *data, size_t length,
		       enum epti_exposure exposure)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	size_t bytes_written, chunk_size;

	lockdep_assert_held(&vm->lock);

	for (bytes_written = 0; bytes_written < length;
	     bytes_written += chunk_size, va += chunk_size) {
		u64 *entry = get_leaf_entry(vcpu, va);
		gfn_t gfn;

		if (!entry)
			return false;

		gfn = is_unused_entry(vm, *entry) ? alloc_shadow_page(vm) :
		      epti_get_entry_gfn(*entry);
		if (gfn - epti_get_guard_gfn(vm) - 1 >= get_page_limit(vm))
			return false;

		chunk_size = min(length - bytes_written, PAGE_SIZE - offset_in_page(va));
		memcpy(get_shadow_page(vm, gfn) + offset_in_page(va), data + bytes_written,
		       chunk_size);
		if (is_unused_entry(vm, *entry))
			epti_set_shadow_pte(vm, entry, gfn, EPTI_PTE_EXPOSURE(exposure));
	}
	return true;
}

/**
 * epti_shadow_supervisor_range() - Make user accesses to a kernel large page fault in
 *	the guest
 * @vcpu: the vCPU
 * @va: a guest-virtual address in the page
 *
 * The 2 MiB around @va get supervisor-only guard entries, which translate nothing.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_shadow_supervisor_range(struct kvm_vcpu *vcpu, u64 va)
{
	struct epti_vm *vm = to_epti_vm(vcpu);
	unsigned int nr_pages = vm->shadow.nr_pages;

	lockdep_assert_held(&vm->lock);

	if (vm->shadow.nr_fault_ranges == MAX_FAULT_RANGES)
		return;

	get_leaf_entry(vcpu, va);
	vm->shadow.nr_fault_ranges += vm->shadow.nr_pages != nr_pages;
}

/**
 * epti_shadow_absent_page() - Make accesses to an unmapped page fault in the guest
 * @vcpu: the vCPU
 * @va: the guest-virtual address
 *
 * The shadow state is discarded before the guest maps the page for user mode.
 *
 * Context: The caller holds vm->lock.  @vcpu must be loaded.
 */
void epti_shadow_absent_page(struct kvm_vcpu *vcpu, u64 va)
{
	struct epti_addr_space space = epti_get_addr_space(vcpu);
	struct epti_vm *vm = to_epti_vm(vcpu);
	struct epti_walk walk;
	u64 *entry;

	lockdep_assert_held(&vm->lock);

	if (epti_walk(&space, va, &walk) || walk.depth != EPTI_LEVELS || !mirror_table(vm, &walk))
		return;

	entry = epti_get_free_shadow_pte(vcpu, va);
	if (entry && *entry && epti_add_walk_dep(vcpu, va, &walk))
		WRITE_ONCE(*entry, 0);
}

static void visit_table(struct epti_vm *vm, gfn_t gfn, int depth, u64 base,
			epti_exposure_fn visit, void *data)
{
	u64 *table = get_shadow_page(vm, gfn);
	u64 index;

	for (index = 0; index < EPTI_TABLE_ENTRIES; index++) {
		u64 va = base + (index << epti_get_entry_shift(depth));

		if (is_unused_entry(vm, table[index]))
			continue;
		if (depth == EPTI_LEVELS - 1)
			visit(data, va, FIELD_GET(EPTI_PTE_EXPOSURE_MASK, table[index]));
		else
			visit_table(vm, epti_get_entry_gfn(table[index]), depth + 1, va, visit,
				    data);
	}
}

/**
 * epti_list_exposures() - Enumerate the upper-half pages that translate in the user
 *	view
 * @vm: the VM's state
 * @visit: called for each page
 * @data: passed to @visit
 *
 * This reads the same tables as the CPU, so the list is complete.
 *
 * Context: The caller holds vm->lock.
 */
void epti_list_exposures(struct epti_vm *vm, epti_exposure_fn visit, void *data)
{
	struct epti_frame *frame;
	unsigned long gfn;

	lockdep_assert_held(&vm->lock);

	xa_for_each(&vm->frames.by_gfn, gfn, frame) {
		if (frame->l3_refcount && frame->page[EPTI_VIEW_USER])
			visit_table(vm, gfn, 1, frame->l3_base, visit, data);
	}
}
