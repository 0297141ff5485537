/* SPDX-License-Identifier: GPL-2.0 */
#include "layout.h"

OUTPUT_FORMAT(binary)
SECTIONS
{
	. = KERNEL_MAP + LOAD_ADDRESS;
	text_start = .;
	.text : AT(LOAD_ADDRESS) { *(.text.boot) *(.text*) . = ALIGN(PAGE_SIZE); }
	text_end = .;
	.data : { *(.rodata*) *(.data*) . = ALIGN(PAGE_SIZE); }

	user_image = .;
	.user USER_BASE : AT(user_image - KERNEL_MAP) {
		*(.user.text*) . = ALIGN(PAGE_SIZE);
		user_text_end = .;
		*(.user.data*) . = ALIGN(PAGE_SIZE);
		user_end = .;
	}

	. = user_image + SIZEOF(.user);
	.bss : AT(ADDR(.bss) - KERNEL_MAP) { *(.bss*) . = ALIGN(PAGE_SIZE); }
	image_end = .;
	/DISCARD/ : { *(.eh_frame) *(.note*) *(.comment) }
}
