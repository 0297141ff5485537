// SPDX-License-Identifier: GPL-2.0
#include "kernel.h"

#define LARGE_PAGE_SIZE (512 * PAGE_SIZE)

u64 init_pml4[512] __aligned(PAGE_SIZE);
static u64 lower_half_entry;
static u64 next_free_gpa = HEAP_START;

u64 virt_to_phys(const void *kernel_address)
{
	u64 address = (u64)kernel_address;

	return address - (address >= KERNEL_MAP ? KERNEL_MAP : DIRECT_MAP);
}

void *phys_to_virt(u64 address)
{
	return (void *)(DIRECT_MAP + (address & PTE_FRAME));
}

void *alloc_page(void)
{
	static const char zeros[PAGE_SIZE];
	void *page = phys_to_virt(next_free_gpa);

	next_free_gpa += PAGE_SIZE;
	if (next_free_gpa > RAM_END) {
		report(false, "the heap stays below RAM_END");
		report_summary();
	}
	copy_memory(page, zeros, PAGE_SIZE);
	return page;
}

/*
 * KVM populates a view on demand. A frame that user code has never accessed would be
 * unreadable even if its kernel address translated.
 */
void *alloc_secret_page(void)
{
	u64 *page = alloc_page();

	*page = SECRET;
	map_page(SCRATCH_ADDRESS, page, USER_DATA);
	call_user(user_read_word, SCRATCH_ADDRESS);
	unmap_page(SCRATCH_ADDRESS);
	return page;
}

u64 alloc_secret_tree(void)
{
	u64 entry = virt_to_phys(alloc_secret_page()) | KERNEL_DATA;

	for (int level = 1; level < 4; level++) {
		u64 *table = alloc_secret_page();

		table[0] = entry;
		entry = virt_to_phys(table) | TABLE;
	}
	return entry;
}

static u64 *get_entry(u64 *table, u64 address, int target_shift)
{
	for (int shift = 39;; shift -= 9) {
		u64 *entry = &table[address >> shift & 511];

		if (shift == target_shift)
			return entry;
		if (!*entry)
			*entry = virt_to_phys(alloc_page()) | TABLE;
		table = phys_to_virt(*entry);
	}
}

u64 *get_pte(u64 *pml4, u64 address)
{
	return get_entry(pml4, address, 12);
}

u64 *get_current_pml4(void)
{
	return phys_to_virt(read_cr(3));
}

static void set_pte(u64 address, u64 pte)
{
	u64 index = PML4_INDEX(address);
	u64 *pml4 = get_current_pml4();

	WRITE_ONCE(*get_pte(index < 256 ? pml4 : init_pml4, address), pte);
	if (!pml4[index])
		pml4[index] = init_pml4[index];
	flush_page(address);
}

void map_page(u64 address, const void *page, u64 flags)
{
	set_pte(address, virt_to_phys(page) | flags);
}

void unmap_page(u64 address)
{
	set_pte(address, 0);
}

void poke_text(const void *text, char byte)
{
	u64 address = virt_to_phys(text);

	WRITE_ONCE(((char *)phys_to_virt(address))[address % PAGE_SIZE], byte);
}

char *load_module(u64 address)
{
	char *page = alloc_page();

	page[PAGE_SIZE - 1] = 0xc3;	/* ret */
	map_page(address, page, KERNEL_TEXT);
	((void (*)(void))address + PAGE_SIZE - 1)();
	return page;
}

u64 *create_address_space(void)
{
	u64 *pml4 = alloc_page();

	copy_memory(pml4, init_pml4, PAGE_SIZE);
	pml4[0] = lower_half_entry;
	return pml4;
}

void switch_address_space(u64 *pml4)
{
	write_cr(3, virt_to_phys(pml4));
}

void init_paging(void)
{
	for (u64 frame = 0; frame < RAM_END; frame += LARGE_PAGE_SIZE)
		*get_entry(init_pml4, DIRECT_MAP + frame, 21) = frame | KERNEL_DATA | PTE_LARGE;

	for (char *page = text_start; page < image_end; page += PAGE_SIZE)
		*get_pte(init_pml4, (u64)page) =
			virt_to_phys(page) | (page < text_end ? KERNEL_TEXT : KERNEL_DATA);

	for (u64 page = USER_BASE; page < (u64)user_end; page += PAGE_SIZE)
		*get_pte(init_pml4, page) = (virt_to_phys(user_image) + page - USER_BASE) |
					   (page < (u64)user_text_end ? USER_TEXT : USER_DATA);
	lower_half_entry = init_pml4[0];
	init_pml4[0] = 0;
}
