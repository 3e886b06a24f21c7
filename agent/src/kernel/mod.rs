pub mod host;

use std::borrow::Cow;
/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WallTime(pub u64);
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Errno(pub u16);
impl Errno {
    pub fn name(self) -> Cow<'static, str> { syscalls::Errno::new(self.0.into()).name().unwrap_or("?").into() }
}
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Syscall(pub u32);
impl Syscall {
    pub fn name(self) -> Cow<'static, str> { syscalls::Sysno::new(self.0 as usize).map_or("?", |s| s.name()).into() }
    pub fn moves_bytes(self) -> bool { self.0 < 2 }
    pub fn has_telling_result(self) -> bool { !self.moves_bytes() }
    pub fn loses_work(self, _errno: Errno) -> bool { self.0 == 1 }
}
