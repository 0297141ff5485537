// SPDX-License-Identifier: GPL-2.0
/*
 * The addresses of the entry areas.  An exit stub addresses its vCPU's area at a constant
 * offset from the kernel GS base, so the areas are as far apart as the GS bases.  Linux
 * allocates each GS base on its CPU's NUMA node.  If the bases span more than the free
 * address range, the vCPUs form groups, each with its own offset and its own exit stubs.
 * This file also builds in user space.
 */
#include <linux/kernel.h>

#include "areas.h"
#include "guest_linux.h"

#define GROUP_SHIFT	32

static unsigned int find_group(const struct epti_groups *groups, u64 gs)
{
	unsigned int group = 0;

	while (group < groups->count && groups->gs_high[group] != gs >> GROUP_SHIFT)
		group++;
	return group;
}

/**
 * epti_add_gs_base() - Add a vCPU to a layout
 * @layout: the layout of the entry areas
 * @gs: the vCPU's kernel GS base
 *
 * A vCPU that needs more than EPTI_MAX_GROUPS groups gets no entry area.
 *
 * Context: No lock is required.
 */
void epti_add_gs_base(struct epti_area_layout *layout, u64 gs)
{
	struct epti_groups *groups = &layout->groups;

	layout->min_gs = groups->count ? min(layout->min_gs, gs) : gs;
	layout->max_gs = max(layout->max_gs, gs);

	if (find_group(groups, gs) == groups->count && groups->count < EPTI_MAX_GROUPS)
		groups->gs_high[groups->count++] = gs >> GROUP_SHIFT;
}

/* Returns the offset that puts the area of GS base @gs in the page at @page_va. */
static u64 get_area_from_gs(u64 page_va, u64 gs)
{
	return page_va + EPTI_AREA_OFFSET - gs;
}

/**
 * epti_finish_area_layout() - Choose the offsets of the entry areas
 * @layout: the layout of the entry areas
 * @space: the address space of a vCPU in the layout
 * @entry_point: the address of the guest kernel's entry point
 * @gs: that vCPU's kernel GS base
 *
 * If groups are needed and the stubs cannot select one, only the vCPUs near @gs get an
 * entry area.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 */
void epti_finish_area_layout(struct epti_area_layout *layout, const struct epti_addr_space *space,
			     u64 entry_point, u64 gs)
{
	u64 half_span = round_down((layout->max_gs - layout->min_gs) / 2, EPTI_PAGE_SIZE);
	struct epti_groups *groups = &layout->groups;
	unsigned int group;

	if (half_span < (EPTI_LINUX_HOLE_ENTRIES / 2 - 1) * EPTI_L3_ENTRY_SIZE) {
		gs = layout->min_gs + half_span;
	} else if (epti_linux_find_gs_copy(space, entry_point, gs, &groups->gs_copy_offset)) {
		for (group = 0; group < groups->count; group++) {
			u64 first_va = EPTI_TOP_L3_ADDRESS(0) + ((u64)group << GROUP_SHIFT);
			u64 first_gs = (u64)groups->gs_high[group] << GROUP_SHIFT;

			layout->area_from_gs[group] =
				get_area_from_gs(first_va, first_gs + gs % EPTI_PAGE_SIZE);
		}
		return;
	}

	groups->count = 1;
	layout->area_from_gs[0] = get_area_from_gs(EPTI_LINUX_HOLE_MIDDLE, gs);
}

/**
 * epti_get_area_va() - Get the address at which the exit stubs expect an entry area
 * @layout: the finished layout
 * @gs: the vCPU's kernel GS base
 *
 * Context: No lock is required.
 * Return: The guest-virtual address, or 0 if @gs is in no group.
 */
u64 epti_get_area_va(const struct epti_area_layout *layout, u64 gs)
{
	unsigned int group = layout->groups.count == 1 ? 0 : find_group(&layout->groups, gs);

	return group < layout->groups.count ? gs + layout->area_from_gs[group] : 0;
}
