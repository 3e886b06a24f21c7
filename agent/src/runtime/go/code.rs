//! Reads the first instructions of Go functions. `cmd/internal/obj/x86/obj6.go` writes them.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

/// The instructions of `code` but for padding, each with its offset as `ip`.
fn instructions(code: &[u8]) -> impl Iterator<Item = Instruction> {
    Decoder::new(64, code, DecoderOptions::NONE)
        .into_iter()
        .take_while(|instruction| !instruction.is_invalid())
        .filter(|instruction| instruction.mnemonic() != Mnemonic::Nop)
}

/// The offset of the instruction to probe in the function that starts with `code`.
///
/// That is the first after the stack check, which runs again when the stack has to grow. Since
/// Go 1.21 it is `PUSHQ BP`, which the kernel emulates at a fifth of the cost of a single step.
/// The check writes only R12 and the flags, so the arguments are still in their registers.
pub fn probe_site(code: &[u8]) -> Option<u64> {
    let mut rest = instructions(code).peekable();
    // For a large frame, R12 stands in for the stack pointer to come; a huge one may underflow.
    let computes_frame = |instruction: &Instruction| match instruction.mnemonic() {
        Mnemonic::Lea | Mnemonic::Mov => {
            instruction.op0_register() == Register::R12
                && [instruction.memory_base(), instruction.op1_register()].contains(&Register::RSP)
        }
        Mnemonic::Sub => instruction.op0_register() == Register::R12,
        mnemonic => mnemonic == Mnemonic::Jb,
    };
    let mut large_frame = false;
    while rest.next_if(computes_frame).is_some() {
        large_frame = true;
    }

    if rest.next_if(compares_stack_guard).is_none() {
        // Only a tiny function has no check. Any other start may be a check of an unknown form.
        let first = rest.next()?;
        let frameless = matches!(
            first.mnemonic(),
            Mnemonic::Ret | Mnemonic::Test | Mnemonic::Jmp
        );
        return (!large_frame && (frameless || opens_frame(&first))).then(|| first.ip());
    }
    rest.next_if(|jump| jump.mnemonic() == Mnemonic::Jbe)?;
    rest.next().filter(opens_frame).map(|site| site.ip())
}

fn compares_stack_guard(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Cmp
        && matches!(instruction.op0_register(), Register::RSP | Register::R12)
        && instruction.memory_base() == Register::R14
}

fn opens_frame(instruction: &Instruction) -> bool {
    matches!(
        (instruction.mnemonic(), instruction.op0_register()),
        // Go 1.20 moves the stack pointer first, and by adding -128 where that is shorter.
        (Mnemonic::Push, Register::RBP) | (Mnemonic::Sub | Mnemonic::Add, Register::RSP)
    )
}

/// The offset from the thread pointer of the first thread-local that `code` loads.
pub fn tls_g(code: &[u8]) -> Option<i32> {
    let mut previous = Instruction::default();
    for load in instructions(code) {
        if load.segment_prefix() != Register::FS {
            previous = load;
            continue;
        }
        // Position-independent code takes the offset from a register, which the linker has the
        // instruction before set to a constant. In a shared library only the loader knows it.
        let base = match load.memory_base() {
            Register::None => 0,
            base if previous.mnemonic() == Mnemonic::Mov && previous.op0_register() == base => {
                previous.try_immediate(1).ok()?
            }
            _ => return None,
        };
        let plain = load.mnemonic() == Mnemonic::Mov
            && load.op1_kind() == OpKind::Memory
            && load.memory_index() == Register::None;
        let offset = base
            .wrapping_add(load.memory_displacement64())
            .cast_signed();
        // An executable's thread-locals lie below the thread pointer.
        return i32::try_from(offset).ok().filter(|&at| plain && at < 0);
    }
    None
}

/// Where the first global slice is that `code` loads, from its start: the pointer and the length are a word apart.
pub fn first_slice(code: &[u8]) -> Option<u64> {
    let mut loads = instructions(code)
        .filter(|load| load.mnemonic() == Mnemonic::Mov && load.is_ip_rel_memory_operand())
        .map(|load| load.ip_rel_memory_address());
    let (first, second) = (loads.next()?, loads.next()?);
    (first.abs_diff(second) == 8).then(|| first.min(second))
}

#[cfg(test)]
mod tests {
    use super::{first_slice, probe_site, tls_g};

    const CMP_SP: &[u8] = b"\x49\x3b\x66\x10";
    const CMP_R12: &[u8] = b"\x4d\x3b\x66\x10";
    const JBE_SHORT: &[u8] = b"\x76\x55";
    const JBE_NEAR: &[u8] = b"\x0f\x86\x55\x01\0\0";
    const PUSH_BP: &[u8] = b"\x55";

    #[test]
    fn the_site_follows_each_form_of_stack_check_and_is_no_lookalike_byte() {
        let lea_r12: &[u8] = b"\x4c\x8d\xa4\x24\x55\xfe\xff\xff";
        let huge_frame: &[u8] = b"\x49\x89\xe4\x49\x81\xec\x55\x55\0\0\x72\x55";
        let nop: &[u8] = b"\x66\x90";
        for check in [
            [CMP_SP, JBE_SHORT].concat(),
            [nop, CMP_SP, JBE_NEAR, nop].concat(),
            [lea_r12, CMP_R12, JBE_NEAR].concat(),
            [huge_frame, CMP_R12, JBE_NEAR].concat(),
        ] {
            let code = [&check, PUSH_BP].concat();
            assert_eq!(probe_site(&code), Some(check.len() as u64), "{code:x?}");
        }
    }

    #[test]
    fn without_a_push_the_site_is_where_the_frame_opens() {
        let sub_sp = b"\x48\x83\xec\x20";
        assert_eq!(probe_site(&[CMP_SP, JBE_SHORT, sub_sp].concat()), Some(6));
    }

    #[test]
    fn a_function_with_no_check_is_probed_at_its_entry() {
        assert_eq!(probe_site(b"\xc3"), Some(0));
        assert_eq!(probe_site(b"\x55\x48\x89\xe5"), Some(0));
    }

    #[test]
    fn an_unknown_or_cut_prologue_has_no_site() {
        let clear_ax: &[u8] = b"\x31\xc0";
        assert_eq!(probe_site(&[CMP_SP, JBE_SHORT, clear_ax].concat()), None);
        assert_eq!(probe_site(&[CMP_SP, PUSH_BP].concat()), None);
        assert_eq!(probe_site(&[CMP_SP, &JBE_NEAR[..3]].concat()), None);
        assert_eq!(probe_site(&[clear_ax, PUSH_BP].concat()), None);
        assert_eq!(probe_site(b""), None);
    }

    #[test]
    fn the_slot_of_g_is_read_from_fixed_and_position_independent_code() {
        assert_eq!(tls_g(b"\x64\x48\x8b\x3c\x25\xf8\xff\xff\xff"), Some(-8));
        let through_cx = b"\x48\xc7\xc1\xa0\xff\xff\xff\x64\x48\x8b\x39";
        assert_eq!(tls_g(through_cx), Some(-96));
    }

    #[test]
    fn a_global_slice_is_known_by_the_loads_of_its_pointer_and_length() {
        let load =
            |displacement: u8| [b"\x48\x8b\x0d".as_slice(), &[displacement, 0, 0, 0]].concat();
        assert_eq!(first_slice(&[load(100), load(101)].concat()), Some(107));
        assert_eq!(first_slice(&[load(100), load(100)].concat()), None);
    }

    #[test]
    fn a_slot_that_only_the_loader_knows_is_not_guessed() {
        assert_eq!(tls_g(b"\x48\x8b\x0d\x10\0\0\0\x64\x48\x8b\x39"), None);
    }
}
