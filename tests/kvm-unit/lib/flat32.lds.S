/* SPDX-License-Identifier: GPL-2.0 */
#include "layout.h"

OUTPUT_FORMAT(binary)
SECTIONS
{
	. = LOAD_ADDRESS;
	.text : { *(.text.boot) *(.text*) *(.rodata*) *(.data*) }
	.bss : { *(.bss*) }
	_end = .;
	/DISCARD/ : { *(.eh_frame) *(.note*) *(.comment) }
}
