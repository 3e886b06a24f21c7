pub mod go;

/// How a call's parent is known.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribution {
    /// The SDK's current span.
    Context = 1,
    /// This goroutine started the span, made the call and ended the span.
    Goroutine = 2,
}

impl Attribution {
    /// The value of `kernel.attribution`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Context => "context",
            Self::Goroutine => "goroutine",
        }
    }
}
