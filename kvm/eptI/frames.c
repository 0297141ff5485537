// SPDX-License-Identifier: GPL-2.0
/* Per-frame state, the view overrides that derive from it, and EPTI's private pages. */
#include <linux/jhash.h>

#include "epti.h"
#include "frames.h"
#include "vm.h"

/**
 * epti_init_frames() - Initialize a VM's frame table and page lists
 * @vm: the VM's state
 *
 * Context: VM creation, or the caller holds kvm->lock.
 */
void epti_init_frames(struct epti_vm *vm)
{
	xa_init_flags(&vm->frames.by_gfn, XA_FLAGS_ACCOUNT);
	INIT_LIST_HEAD(&vm->frames.unused);
	INIT_LIST_HEAD(&vm->frames.vcpu_pages);
	INIT_LIST_HEAD(&vm->frames.shadow_pages);
	INIT_LIST_HEAD(&vm->frames.free_pages);
}

/**
 * epti_destroy_frames() - Free a VM's frame table and private pages
 * @vm: the VM's state
 *
 * The state must have been reset, and the views destroyed.
 *
 * Context: VM destruction.
 */
void epti_destroy_frames(struct epti_vm *vm)
{
	struct page *page, *next;

	list_splice(&vm->frames.vcpu_pages, &vm->frames.free_pages);
	list_for_each_entry_safe(page, next, &vm->frames.free_pages, lru) {
		list_del(&page->lru);
		put_page(page);
	}
	xa_destroy(&vm->frames.by_gfn);
}

/**
 * epti_alloc_page() - Allocate a zeroed private page
 * @vm: the VM's state
 * @page_list: the list that receives the page
 *
 * Released pages are reused, and return to the host only when the VM is destroyed.
 *
 * Context: The caller holds vm->lock.
 * Return: The page, or NULL after epti_record_oom().
 */
struct page *epti_alloc_page(struct epti_vm *vm, struct list_head *page_list)
{
	struct page *page = list_first_entry_or_null(&vm->frames.free_pages, struct page, lru);

	lockdep_assert_held(&vm->lock);

	if (page) {
		list_move(&page->lru, page_list);
		clear_page(page_address(page));
		return page;
	}

	page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	if (page)
		list_add(&page->lru, page_list);
	else
		epti_record_oom(vm);
	return page;
}

static bool is_in_use(const struct epti_frame *frame)
{
	return list_empty(&frame->unused_link);
}

/**
 * epti_find_frame() - Look up a frame
 * @vm: the VM's state
 * @gfn: the guest frame number
 *
 * Context: The caller holds vm->lock.
 * Return: The frame, valid until epti_unlock(), or NULL if @gfn is not in use.
 */
struct epti_frame *epti_find_frame(struct epti_vm *vm, gfn_t gfn)
{
	struct epti_frame *frame = xa_load(&vm->frames.by_gfn, gfn);

	lockdep_assert_held(&vm->lock);

	return frame && is_in_use(frame) ? frame : NULL;
}

/**
 * epti_has_frames() - Check whether any frame is in use
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 * Return: %true if at least one frame is in use.
 */
bool epti_has_frames(struct epti_vm *vm)
{
	struct epti_frame *frame;
	unsigned long gfn;

	lockdep_assert_held(&vm->lock);

	xa_for_each(&vm->frames.by_gfn, gfn, frame) {
		if (is_in_use(frame))
			return true;
	}
	return false;
}

/**
 * epti_get_frame() - Look up a frame, or create it
 * @vm: the VM's state
 * @gfn: the guest frame number
 *
 * The caller modifies the frame, and then calls epti_update_frame().
 *
 * Context: The caller holds vm->lock.
 * Return: The frame, valid until epti_unlock(), or NULL after epti_record_oom().
 */
struct epti_frame *epti_get_frame(struct epti_vm *vm, gfn_t gfn)
{
	struct epti_frame *frame = xa_load(&vm->frames.by_gfn, gfn);

	lockdep_assert_held(&vm->lock);

	if (frame) {
		list_del_init(&frame->unused_link);
		return frame;
	}

	frame = kzalloc(sizeof(*frame), GFP_KERNEL_ACCOUNT);
	if (!frame || xa_insert(&vm->frames.by_gfn, gfn, frame, GFP_KERNEL_ACCOUNT)) {
		kfree(frame);
		epti_record_oom(vm);
		return NULL;
	}

	frame->gfn = gfn;
	INIT_LIST_HEAD(&frame->unused_link);
	return frame;
}

/**
 * epti_frame_is_write_tracked() - Check whether guest writes to a frame must exit
 * @frame: the frame
 *
 * Context: The caller holds vm->lock.
 * Return: %true if writes to @frame must cause a VM exit.
 */
bool epti_frame_is_write_tracked(const struct epti_frame *frame)
{
	return frame->walk_dep_count || frame->pml4 || frame->is_source || frame->is_mirrored ||
	       frame->rings || frame->exec_writable || frame->page[EPTI_VIEW_KERNEL];
}

static void apply_override(struct epti_vm *vm, struct epti_frame *frame, enum epti_view view)
{
	u8 access = kvm_epti_get_default_access(vm->kvm, view, frame->gfn);
	struct page *page = frame->page[view];

	if (frame->exec_allowed)
		access |= EPTI_X;
	if (epti_frame_is_write_tracked(frame))
		access &= ~EPTI_W;
	if (view == EPTI_VIEW_USER && frame->l3_refcount)
		access = 0;

	if (kvm_epti_set_override(vm->kvm, view, frame->gfn, page,
				  page ? frame->access[view] : access))
		epti_record_oom(vm);
}

/**
 * epti_update_frame() - Apply a frame's state to both views
 * @vm: the VM's state
 * @frame: the frame
 *
 * A frame that needs no override becomes unused.  It stays allocated until
 * epti_unlock(), so that callers further up the stack can keep their pointers.
 *
 * Context: The caller holds vm->lock.
 */
void epti_update_frame(struct epti_vm *vm, struct epti_frame *frame)
{
	lockdep_assert_held(&vm->lock);

	apply_override(vm, frame, EPTI_VIEW_KERNEL);
	apply_override(vm, frame, EPTI_VIEW_USER);
	frame->has_checksum &= frame->is_source || frame->exec_writable;

	if (!epti_frame_is_write_tracked(frame) && !frame->l3_refcount && !frame->exec_allowed &&
	    !frame->page[EPTI_VIEW_USER])
		list_move(&frame->unused_link, &vm->frames.unused);
	else
		list_del_init(&frame->unused_link);
}

/**
 * epti_free_unused_frames() - Free the unused frames
 * @vm: the VM's state
 *
 * Only epti_unlock() may call this.
 *
 * Context: The caller holds vm->lock.
 */
void epti_free_unused_frames(struct epti_vm *vm)
{
	struct epti_frame *frame, *next;

	lockdep_assert_held(&vm->lock);

	list_for_each_entry_safe(frame, next, &vm->frames.unused, unused_link)
		kfree(xa_erase(&vm->frames.by_gfn, frame->gfn));
	INIT_LIST_HEAD(&vm->frames.unused);
}

/**
 * epti_checksum_frame() - Compute the checksum of a guest page
 * @vm: the VM's state
 * @gfn: the guest frame number
 *
 * Context: The caller holds vm->lock.
 * Return: The checksum of the readable content.
 */
u32 epti_checksum_frame(struct epti_vm *vm, gfn_t gfn)
{
	u32 words[64], checksum = 0;
	int offset;

	lockdep_assert_held(&vm->lock);

	for (offset = 0; offset < PAGE_SIZE; offset += sizeof(words)) {
		if (!kvm_read_guest_page(vm->kvm, gfn, words, offset, sizeof(words)))
			checksum = jhash2(words, ARRAY_SIZE(words), checksum);
	}
	return checksum;
}

/**
 * epti_track_content() - Write-track a frame and record its checksum
 * @vm: the VM's state
 * @frame: the frame
 *
 * The caller has set @frame->is_source or @frame->exec_writable.  CPU writes then exit.
 * The audit detects other writes by the checksum, which is taken when the first of the
 * two flags is set.
 *
 * Context: The caller holds vm->lock.
 */
void epti_track_content(struct epti_vm *vm, struct epti_frame *frame)
{
	lockdep_assert_held(&vm->lock);

	epti_update_frame(vm, frame);
	if (!frame->has_checksum)
		frame->checksum = epti_checksum_frame(vm, frame->gfn);
	frame->has_checksum = true;
}

/**
 * epti_replace_frame() - Map a private page at a frame in one view
 * @vm: the VM's state
 * @view: the view
 * @gfn: the guest frame number
 * @page: the private page
 * @access: a mask of EPTI_R, EPTI_W and EPTI_X
 *
 * Context: The caller holds vm->lock.
 * Return: %false if the frame could not be allocated.
 */
bool epti_replace_frame(struct epti_vm *vm, enum epti_view view, gfn_t gfn, struct page *page,
			u8 access)
{
	struct epti_frame *frame = epti_get_frame(vm, gfn);

	lockdep_assert_held(&vm->lock);

	if (!frame)
		return false;

	frame->page[view] = page;
	frame->access[view] = access;
	epti_update_frame(vm, frame);
	return true;
}

/**
 * epti_zap_shadow_frames() - Clear every frame's shadow state, and release the shadow
 *	pages
 * @vm: the VM's state
 *
 * Context: The caller holds vm->lock.
 */
void epti_zap_shadow_frames(struct epti_vm *vm)
{
	struct epti_frame *frame;
	unsigned long gfn;

	lockdep_assert_held(&vm->lock);

	xa_for_each(&vm->frames.by_gfn, gfn, frame) {
		frame->is_source = false;
		frame->is_mirrored = false;
		frame->rings = 0;
		frame->patched = false;
		memset(frame->page, 0, sizeof(frame->page));
		epti_update_frame(vm, frame);
	}
	list_splice_init(&vm->frames.shadow_pages, &vm->frames.free_pages);
}
