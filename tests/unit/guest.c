// SPDX-License-Identifier: GPL-2.0
#include "guest.h"

#define FIRST_ALLOCATED_GFN	0x100
#define INT3		0xcc

struct guest guest;

static u64 *frames[GUEST_FRAMES];
static u64 written_gfns[GUEST_FRAMES], nr_written_gfns, next_gfn;

static bool read_guest(void *opaque, u64 gpa, void *buffer, size_t length)
{
	u64 gfn = gpa / PAGE, offset = gpa % PAGE;

	CHECK(opaque == &guest);
	CHECK(length && offset + length <= PAGE);

	guest.read_count++;
	if (gfn >= GUEST_FRAMES)
		return false;

	if (frames[gfn])
		memcpy(buffer, (u8 *)frames[gfn] + offset, length);
	else
		memset(buffer, 0, length);

	if (guest.after_read)
		guest.after_read();
	return true;
}

void guest_reset(void)
{
	while (nr_written_gfns) {
		u64 gfn = written_gfns[--nr_written_gfns];

		free(frames[gfn]);
		frames[gfn] = NULL;
	}
	next_gfn = FIRST_ALLOCATED_GFN;
	guest = (struct guest){
		.space = { .read = read_guest, .guest = &guest, .cr3 = make_pte(PML4_GFN, 0) },
	};
}

u64 *guest_get_frame(u64 gfn)
{
	CHECK(gfn < GUEST_FRAMES);
	if (!frames[gfn]) {
		frames[gfn] = calloc(1, PAGE);
		written_gfns[nr_written_gfns++] = gfn;
	}
	return frames[gfn];
}

u64 guest_alloc_frame(void)
{
	return next_gfn++;
}

u64 *guest_get_entry(u64 va, enum depth depth)
{
	static const int shifts[] = { 39, 30, 21, 12 };
	u64 gfn = PML4_GFN;

	if (depth != PML4) {
		u64 *parent = guest_get_entry(va, depth - 1);

		if (!*parent)
			*parent = make_pte(guest_alloc_frame(), TABLE);
		gfn = epti_get_entry_gfn(*parent);
	}
	return &guest_get_frame(gfn)[va >> shifts[depth] & 511];
}

u8 *guest_map(u64 va, u64 flags)
{
	u64 gfn = guest_alloc_frame();

	*guest_get_entry(va, L1) = make_pte(gfn, flags);
	return memset(guest_get_frame(gfn), INT3, PAGE);
}

void guest_map_pages(u64 va, unsigned int count, u64 flags)
{
	while (count--)
		*guest_get_entry(va + count * PAGE, L1) = make_pte(0x9000, flags);
}

void guest_fill_table(u64 gfn, unsigned int first_index, u64 entry)
{
	while (first_index < EPTI_TABLE_ENTRIES)
		guest_get_frame(gfn)[first_index++] = entry;
}

void guest_write(u64 va, const void *bytes, size_t length)
{
	while (length) {
		size_t chunk_size = min(length, (size_t)(PAGE - va % PAGE));
		u64 *entry = guest_get_entry(va, L1);

		if (!*entry)
			guest_map(va, KERNEL_CODE);
		memcpy((u8 *)guest_get_frame(epti_get_entry_gfn(*entry)) + va % PAGE, bytes,
		       chunk_size);

		va += chunk_size;
		bytes += chunk_size;
		length -= chunk_size;
	}
}
