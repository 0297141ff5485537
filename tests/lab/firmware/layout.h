/* SPDX-License-Identifier: GPL-2.0 */
#ifndef LAYOUT_H
#define LAYOUT_H

/* The physical addresses of the boot page tables and of the loaded image */
#define BOOT_TABLES	0x1000
#define IMAGE		0x10000
/* The test writes the name of a scenario near the end of the ROM. */
#define SCENARIO_NAME	(IMAGE + 0xff00)

#define CR0_BITS	0x80010031	/* PG, WP, NE, ET, PE */
#define CR4_BITS	0x20a0		/* VMXE, PGE, PAE */

#define KERNEL_CS	0x08
#define KERNEL_DS	0x10
#define USER_DS		0x1b
#define USER_CS		0x23
#define GDT_LIMIT	0x27

#endif /* LAYOUT_H */
