// SPDX-License-Identifier: GPL-2.0
/*
 * Frames that a process owns, and that vCPUs rely on until the next write: LDTs and the
 * PML4s of exempt processes.  Write-tracking a frame flushes every vCPU's TLB, and
 * processes can create such frames at any rate.  So each type has a ring buffer of fixed
 * size, and a rate limit.
 */
#include "epti.h"
#include "frame_ring.h"
#include "frames.h"
#include "vm.h"
#include "window.h"

static const struct epti_rate addition_rates[EPTI_NR_RINGS] = {
	[EPTI_RING_LDT] = { .interval_ns = 50 * NSEC_PER_MSEC, .burst = 1 },
	[EPTI_RING_EXEMPT] = { .interval_ns = 100 * NSEC_PER_MSEC, .burst = 8 },
};

/**
 * epti_ring_has_frame() - Check whether a ring holds a frame
 * @vm: the VM's state
 * @type: the ring
 * @gfn: the guest frame number
 *
 * Context: The caller holds vm->lock.
 * Return: %true if the guest has not written @gfn since it was added.
 */
bool epti_ring_has_frame(struct epti_vm *vm, enum epti_ring_type type, gfn_t gfn)
{
	struct epti_frame *frame = epti_find_frame(vm, gfn);

	lockdep_assert_held(&vm->lock);

	return frame && (frame->rings & BIT(type));
}

/**
 * epti_ring_accepts_frames() - Check a ring's rate limit
 * @vm: the VM's state
 * @type: the ring
 *
 * Context: The caller holds vm->lock.
 * Return: %true if the caller may add the frames of one object.
 */
bool epti_ring_accepts_frames(struct epti_vm *vm, enum epti_ring_type type)
{
	lockdep_assert_held(&vm->lock);

	return epti_rate_allows(&vm->rings[type].additions, addition_rates[type]);
}

/**
 * epti_remove_ring_frame() - Remove a frame from some rings, if they hold it
 * @vm: the VM's state
 * @gfn: the guest frame number
 * @type_mask: a bit for each enum epti_ring_type
 *
 * Every vCPU then synchronizes before it runs again.
 *
 * Context: The caller holds vm->lock.
 */
void epti_remove_ring_frame(struct epti_vm *vm, gfn_t gfn, u8 type_mask)
{
	struct epti_frame *frame = epti_find_frame(vm, gfn);
	unsigned int type, i;

	lockdep_assert_held(&vm->lock);

	if (!frame || !(frame->rings & type_mask))
		return;

	for (type = 0; type < EPTI_NR_RINGS; type++) {
		for (i = 0; (type_mask & BIT(type)) && i < EPTI_RING_FRAMES; i++) {
			if (vm->rings[type].gfns[i] == gfn)
				vm->rings[type].gfns[i] = EPTI_NO_GFN;
		}
	}

	epti_request_sync(vm);
	frame->rings &= ~type_mask;
	epti_update_frame(vm, frame);
}

/**
 * epti_add_ring_frame() - Write-track a frame, in place of the ring's oldest
 * @vm: the VM's state
 * @type: the ring
 * @gfn: the guest frame number
 *
 * Context: The caller holds vm->lock.
 * Return: %true on success.
 */
bool epti_add_ring_frame(struct epti_vm *vm, enum epti_ring_type type, gfn_t gfn)
{
	struct epti_frame_ring *ring = &vm->rings[type];
	gfn_t *oldest_gfn = &ring->gfns[ring->next_index++ % EPTI_RING_FRAMES];
	struct epti_frame *frame;

	lockdep_assert_held(&vm->lock);

	epti_charge_rate(&ring->additions, addition_rates[type]);
	epti_remove_ring_frame(vm, *oldest_gfn, BIT(type));

	frame = epti_in_window(vm, gfn) ? NULL : epti_get_frame(vm, gfn);
	if (!frame)
		return false;

	*oldest_gfn = gfn;
	frame->rings |= BIT(type);
	epti_update_frame(vm, frame);
	return true;
}

/**
 * epti_clear_ring() - Remove every frame from a ring
 * @vm: the VM's state
 * @type: the ring
 *
 * Context: The caller holds vm->lock.
 */
void epti_clear_ring(struct epti_vm *vm, enum epti_ring_type type)
{
	unsigned int i;

	lockdep_assert_held(&vm->lock);

	for (i = 0; i < EPTI_RING_FRAMES; i++)
		epti_remove_ring_frame(vm, vm->rings[type].gfns[i], BIT(type));
}
