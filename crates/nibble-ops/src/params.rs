//! A kernel's `Params`: its fields as a call names them, their bytes, and what the compiler is told to check.

use std::fmt::Write;

use nibble_device::{Address, TensorMap};

use crate::Place;

/// One entry in a call's list of arguments.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    /// As in the kernel's source. It is empty for an array's later elements, and for [`Arg::End`].
    pub name: &'static str,
    pub arg: Arg,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Arg {
    /// Null for `None`. Binding fails if the caller's memory makes the address no multiple of `align`.
    Pointer {
        place: Option<Place>,
        written: bool,
        align: usize,
    },
    I32(i32),
    I64(i64),
    F32(f32),
    TensorMap {
        place: Place,
        map: Box<TensorMap>,
    },
    /// A `Checker` (`kernels/common/fault.cuh`), for a test of values that only the device holds: the fault record,
    /// and the check's number. The error names the node, and fills in `{value}` and `{limit}` in the message.
    Check {
        message: &'static str,
    },
    /// The fields up to the matching [`Arg::End`] are those of a nested struct with this alignment.
    Struct {
        align: usize,
    },
    End {
        align: usize,
    },
}

impl Arg {
    /// Its size and alignment in bytes.
    #[inline]
    pub(crate) fn extent(&self) -> (usize, usize) {
        match *self {
            Self::I32(_) | Self::F32(_) => (4, 4),
            Self::I64(_) | Self::Pointer { .. } => (8, 8),
            Self::Check { .. } => (16, 8),
            Self::TensorMap { .. } => (128, 64),
            Self::Struct { align } | Self::End { align } => (0, align),
        }
    }

    /// Its case of `Argument` in `kernels/common/arguments.cuh`.
    fn kind(&self) -> &'static str {
        match self {
            Self::Pointer { written: false, .. } => "ConstPointer",
            Self::Pointer { written: true, .. } => "Pointer",
            Self::I32(_) => "Int",
            Self::I64(_) => "Long",
            Self::F32(_) => "Float",
            Self::TensorMap { .. } => "TensorMap",
            Self::Check { .. } => "Checker",
            Self::Struct { .. } | Self::End { .. } => "Struct",
        }
    }
}

/// The bytes of a `Params`, laid out as a C compiler would.
pub struct Params {
    bytes: Vec<u8>,
    align: usize,
}

impl Default for Params {
    fn default() -> Self {
        // Room for most kernels, since a plan lays out hundreds of these.
        Self { bytes: Vec::with_capacity(448), align: 0 }
    }
}

impl Params {
    /// Appends a field and returns its offset. Whatever depends on an address is left zero.
    #[inline]
    pub fn push(&mut self, arg: &Arg) -> usize {
        let (size, align) = arg.extent();
        let at = aligned(self.bytes.len(), align);
        if at > self.bytes.len() {
            self.bytes.resize(at, 0);
        }
        self.align = self.align.max(align);
        match arg {
            Arg::I32(value) => self.bytes.extend_from_slice(&value.to_le_bytes()),
            Arg::I64(value) => self.bytes.extend_from_slice(&value.to_le_bytes()),
            Arg::F32(value) => self.bytes.extend_from_slice(&value.to_le_bytes()),
            Arg::Pointer { .. } => self.bytes.extend_from_slice(&[0; 8]),
            Arg::Struct { .. } | Arg::End { .. } => {}
            _ => self.bytes.resize(at + size, 0),
        }
        at
    }

    pub fn set_word(&mut self, at: usize, value: Address) {
        self.bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.resize(self.bytes.len().next_multiple_of(self.align.max(1)), 0);
        self.bytes
    }
}

/// Where each of these fields lies, and then where the last one ends.
pub(crate) fn offsets(fields: &[Field]) -> impl Iterator<Item = usize> {
    fields.iter().map(|field| field.arg.extent()).chain([(0, 1)]).scan(0, |end, (size, align)| {
        let at = aligned(*end, align);
        *end = at + size;
        Some(at)
    })
}

/// As `next_multiple_of` for a power of two, without a division.
fn aligned(at: usize, align: usize) -> usize {
    (at + align - 1) & !(align - 1)
}

/// The macros of `kernels/common/arguments.cuh` that compile only if `Params` has exactly these fields.
pub(crate) fn assertions(fields: &[Field]) -> String {
    let (mut text, mut params) = (String::new(), Params::default());
    // The open structs: each one's path, ending in a dot, and its members so far.
    let mut open = vec![(String::new(), 0)];
    let close = |text: &mut String, (path, members): (String, usize)| {
        let bindings: String = (0..members).map(|index| format!(",m{index}")).collect();
        _ = write!(text, "NIBBLE_MEMBERS({}{bindings})", format!("p.{path}").trim_end_matches('.'));
    };
    // How deep it is inside a later struct of an array. The first one's assertions hold for those too.
    let mut repeated = 0;
    for (index, Field { name, arg }) in fields.iter().enumerate() {
        let at = params.push(arg);
        let opens = matches!(arg, Arg::Struct { .. });
        if repeated > 0 || (opens && name.is_empty()) {
            repeated += usize::from(opens);
            repeated -= usize::from(matches!(arg, Arg::End { .. }));
            continue;
        }
        if let Arg::End { .. } = arg {
            close(&mut text, open.pop().expect("structs are closed in order"));
        }
        let Some((path, members)) = open.last_mut().filter(|_| !name.is_empty()) else { continue };
        // An array of structs is one member, given as `sides[0]`, `sides[1]` and so on.
        *members += usize::from(!name.ends_with(']') || name.ends_with("[0]"));
        let path = format!("{path}{name}");
        if let Arg::Struct { .. } = arg {
            open.push((path + ".", 0));
        } else {
            let more =
                fields[index + 1..].iter().take_while(|next| next.name.is_empty() && next.arg.kind() == arg.kind());
            _ = write!(text, "NIBBLE_FIELD({path},{},{at},{})", arg.kind(), arg.extent().0 * (1 + more.count()));
        }
    }
    close(&mut text, open.swap_remove(0));
    text + &format!("NIBBLE_SIZE({})", params.finish().len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Call;
    use nibble_device::KernelSpec;

    #[test]
    fn fields_and_nested_structs_are_padded_as_in_c() {
        let call = Call::new(KernelSpec::new("a.cu", "a"), [1; 3], 32)
            .int("a", 1)
            .nested("b", |call| call.int("c", 2).long("d", 3).int("e", 4))
            .array("f", [5, 6], Call::int);
        let mut params = Params::default();
        let offsets: Vec<_> = call.args.iter().map(|field| params.push(&field.arg)).collect();
        assert_eq!(offsets, [0, 8, 8, 16, 24, 32, 32, 36]);
        assert_eq!(params.finish(), [1, 0, 2, 0, 3, 0, 4, 0, 5, 6].map(i32::to_le_bytes).concat());
    }
}
