OUTPUT_FORMAT(binary)
SECTIONS
{
	. = 0x10000;
	.text : { *(.text.start) *(.text*) *(.rodata*) }
	scenarios : { *(scenarios) }
	.data : { *(.data*) }
	. = 0x100000;
	.bss : { *(.bss*) }
	/DISCARD/ : { *(.eh_frame) *(.note*) *(.comment) }
}
