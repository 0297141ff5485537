// SPDX-License-Identifier: GPL-2.0
/* Tests of epti_classify_access(). */
#include "access.h"
#include "unit.h"

#define USER_RIP	0x400000
#define USER_RSP	0x7fff0000
#define ADDRESS		0xffff888000001000ULL

static struct epti_instruction make_instruction(struct code code)
{
	struct epti_instruction instruction = {
		.length = min_t(size_t, code.length, EPTI_MAX_INSN_LENGTH), .is_64bit = true,
		.rip = USER_RIP, .rsp = USER_RSP,
	};

	memcpy(instruction.code, code.bytes, instruction.length);
	return instruction;
}

static bool is_port_io(struct code code, bool is_64bit)
{
	struct epti_instruction instruction = make_instruction(code);
	enum epti_access access;

	instruction.is_64bit = is_64bit;
	access = epti_classify_access(&instruction, ADDRESS);
	return access == EPTI_ACCESS_PORT_IO || access == EPTI_ACCESS_STRING_IO;
}

#define IS_PORT_IO(text)	is_port_io(CODE(text), true)

static enum epti_access classify_access(struct code code, u64 va)
{
	struct epti_instruction instruction = make_instruction(code);

	return epti_classify_access(&instruction, va);
}

#define CHECK_READS(text)	CHECK_EQ(classify_access(CODE(text), ADDRESS), EPTI_ACCESS_READ)
#define CHECK_WRITES(text)	CHECK_EQ(classify_access(CODE(text), ADDRESS), EPTI_ACCESS_WRITE)

TEST(integer_instruction_is_classified_as_read_or_write)
{
	CHECK_READS("mov (%rax), %ecx");
	CHECK_WRITES("mov %ecx, (%rax)");
	CHECK_READS("cmp %ecx, (%rax)");
	CHECK_WRITES("xor %cl, (%rax)");
	CHECK_READS("cmpq $1, (%rax)");
	CHECK_WRITES("lock addq $1, (%rax)");
	CHECK_READS("testb $1, (%rax)");
	CHECK_WRITES("notb (%rax)");
	CHECK_READS("btl $1, (%rax)");
	CHECK_WRITES("btsl $1, (%rax)");
	CHECK_READS("movbe (%rax), %ecx");
	CHECK_WRITES("movbe %ecx, (%rax)");
	CHECK_READS("crc32l (%rax), %ecx");
	CHECK_WRITES("cmpxchg16b (%rax)");
	CHECK_WRITES("sete (%rax)");
}

TEST(fpu_or_vector_instruction_is_classified_as_read_or_write)
{
	CHECK_READS("fldt (%rax)");
	CHECK_WRITES("fistpq (%rax)");
	CHECK_READS("movq (%rax), %xmm0");
	CHECK_WRITES("movd %xmm0, (%rax)");
	CHECK_READS("vmovdqu (%rax), %ymm0");
	CHECK_WRITES("vmovdqu %ymm0, (%rax)");
	CHECK_WRITES("vmovdqu %ymm8, (%r8)");
	CHECK_WRITES("vmovdqu64 %zmm0, (%rax)");
	CHECK_READS("vpmovzxbw (%rax), %ymm0");
	CHECK_WRITES("vpmovwb %zmm0, (%rax)");
	CHECK_WRITES("vextracti128 $1, %ymm0, (%rax)");
	CHECK_READS("kmovw (%rax), %k1");
	CHECK_WRITES("kmovw %k1, (%rax)");
	CHECK_WRITES(".byte 0x66, 0x0f, 0x1b, 0x00");		/* BNDMOV */
	CHECK_READS("xrstor (%rax)");
	CHECK_WRITES("xsave (%rax)");
	CHECK_READS("clwb (%rax)");
}

TEST(instruction_with_two_memory_operands_is_classified_by_address)
{
	struct epti_instruction movs = make_instruction(CODE("rep movsq"));

	CHECK_READS("pushq (%rax)");
	CHECK_EQ(classify_access(CODE("pushq (%rax)"), USER_RSP - 8), EPTI_ACCESS_WRITE);
	CHECK_WRITES("popq (%rax)");
	CHECK_EQ(classify_access(CODE("popq (%rax)"), USER_RSP), EPTI_ACCESS_READ);

	movs.rdi = ADDRESS;
	CHECK_EQ(epti_classify_access(&movs, ADDRESS), EPTI_ACCESS_WRITE);
	movs.rsi = ADDRESS;
	CHECK_EQ(epti_classify_access(&movs, ADDRESS), EPTI_ACCESS_READ);
}

TEST(access_is_a_fetch_only_of_the_missing_part_of_an_instruction)
{
	CHECK_EQ(classify_access(CODE(""), USER_RIP), EPTI_ACCESS_FETCH);
	CHECK_EQ(classify_access(CODE(".byte 0x48, 0x8b"), USER_RIP + 2), EPTI_ACCESS_FETCH);
	CHECK_EQ(classify_access(CODE("mov (%rax), %rax"), USER_RIP + 3), EPTI_ACCESS_READ);
}

TEST(far_calls_and_string_io_are_distinguished)
{
	CHECK_EQ(classify_access(CODE("lcall *(%rax)"), ADDRESS), EPTI_ACCESS_FAR_CALL);
	CHECK_EQ(classify_access(CODE("insb"), ADDRESS), EPTI_ACCESS_STRING_IO);
	CHECK_EQ(classify_access(CODE("inb %dx, %al"), ADDRESS), EPTI_ACCESS_PORT_IO);
}

TEST(port_io_is_exactly_twelve_opcodes_in_either_mode)
{
	struct code port_io_code =
		CODE("insb; insl; outsb; outsl\n"
		     "inb $0, %al; inl $0, %eax; outb %al, $0; outl %eax, $0\n"
		     "inb %dx, %al; inl %dx, %eax; outb %al, %dx; outl %eax, %dx");

	for (int opcode = 1; opcode < 256; opcode++) {
		u8 bytes[EPTI_MAX_INSN_LENGTH] = { opcode };
		bool expected = memchr(port_io_code.bytes, opcode, port_io_code.length);

		CHECK_EQ(is_port_io((struct code){ bytes, sizeof(bytes) }, true), expected);
		CHECK_EQ(is_port_io((struct code){ bytes, sizeof(bytes) }, false), expected);
	}
}

TEST(port_io_may_have_prefixes)
{
	CHECK(IS_PORT_IO("outw %ax, %dx"));
	CHECK(IS_PORT_IO("rep outsw %fs:(%esi), %dx"));
}

TEST(port_io_may_have_rex_only_in_long_mode)
{
	struct code code = CODE(".byte 0x48; inb %dx, %al");

	CHECK(is_port_io(code, true));
	CHECK(!is_port_io(code, false));
}

TEST(port_io_is_not_the_same_opcode_in_another_map)
{
	CHECK(!IS_PORT_IO("paddsb %mm0, %mm0"));
	CHECK(!IS_PORT_IO("vpaddsb %xmm0, %xmm0, %xmm0"));
	CHECK(!IS_PORT_IO(".byte 0xd5, 0x80, 0xec, 0xc0"));		/* PADDSB with REX2 */
}

TEST(port_io_is_not_found_after_a_forced_emulation_prefix)
{
	CHECK(!IS_PORT_IO("ud2; .ascii \"kvm\"; inb %dx, %al"));
}

TEST(port_io_is_not_found_in_code_that_is_truncated)
{
	CHECK(!IS_PORT_IO(""));
	CHECK(!IS_PORT_IO(".byte 0x66, 0xf3"));
}

TEST(port_io_is_not_found_beyond_the_maximum_instruction_length)
{
	CHECK(IS_PORT_IO(".skip 14, 0x66; inb %dx, %al"));
	CHECK(!IS_PORT_IO(".skip 15, 0x66; inb %dx, %al"));
}
