//! Links a tiny imitation of a Go executable, so that unit tests need no toolchain.

use object::elf;

use super::types::Kind;

/// The address of the file's first byte.
const BASE: u64 = 0x40_0000;
/// The ELF header and one program header.
const HEADERS_LEN: usize = 64 + 56;
/// A load of `g`, for the one function that is read for it.
const LOAD_G: &[u8] = b"\x64\x48\x8b\x3c\x25\xf0\xff\xff\xff";
/// A stack check and `PUSHQ BP`.
const PROLOGUE: &[u8] = b"\x49\x3b\x66\x10\x76\x10\x55";
const FUNCTION_LEN: u64 = 16;

/// The file offset of the `PUSHQ BP` in the function at `index`.
pub fn site(index: u64) -> u64 {
    HEADERS_LEN as u64 + index * FUNCTION_LEN + PROLOGUE.len() as u64 - 1
}

#[derive(Default)]
pub struct Linker {
    /// Leave pointers to relocations, as LLD does.
    relocates: bool,
    file: Vec<u8>,
    relocations: Vec<[u64; 3]>,
    sections: Vec<(&'static str, u64, u64)>,
}

impl Linker {
    pub fn link(functions: &[&str], relocates: bool) -> Vec<u8> {
        let mut linker = Self {
            relocates,
            file: vec![0; HEADERS_LEN],
            ..Self::default()
        };
        linker.module(functions);
        let modules = "dep\tgo.opentelemetry.io/otel/sdk\tv1.2.3\t\n";
        let header = [b"\xff Go buildinf:\x08\x02".as_slice(), &[0; 16]].concat();
        let info = [header, counted("go1.99"), counted(modules)].concat();
        linker.section(".go.buildinfo", &info);
        linker.finish()
    }

    fn put(&mut self, bytes: &[u8]) -> u64 {
        self.file.resize(self.file.len().next_multiple_of(8), 0);
        self.file.extend(bytes);
        BASE + (self.file.len() - bytes.len()) as u64
    }

    /// Puts `words`, of which those that are addresses in the file count as pointers.
    fn words(&mut self, words: &[u64]) -> u64 {
        let start = self.put(&[]);
        for &word in words {
            let relocated = self.relocates && (BASE..2 * BASE).contains(&word);
            let at = self.put(&if relocated { 0 } else { word }.to_le_bytes());
            let relocation = [at, elf::R_X86_64_RELATIVE.into(), word];
            self.relocations.extend(relocated.then_some(relocation));
        }
        start
    }

    fn section(&mut self, name: &'static str, bytes: &[u8]) -> u64 {
        let start = self.put(bytes);
        self.sections.push((name, start, bytes.len() as u64));
        start
    }

    fn module(&mut self, functions: &[&str]) {
        let count = functions.len() as u64;
        let text = self.put(&[]);
        let (mut names, mut index, mut records) = (vec![0], vec![], vec![]);
        for (position, name) in (0..).zip(functions) {
            let mut code = [0xcc; FUNCTION_LEN as usize];
            let loads_g = *name == super::LOADS_G;
            let start = if loads_g { LOAD_G } else { PROLOGUE };
            code[..start.len()].copy_from_slice(start);
            let entry = (self.put(&code) - text) as u32;
            index.extend([entry, (count as u32 + 1 + position) * 8]);
            records.extend([entry, names.len() as u32]);
            names.extend([name.as_bytes(), b"\0"].concat());
        }
        index.extend([(count * FUNCTION_LEN) as u32, 0]);
        let table = [index, records].concat();
        let (names_len, table_len) = (names.len() as u64, table.len() as u64 * 4);

        let table_at = 72 + names_len.next_multiple_of(8);
        let header = [0x0801_0000_ffff_fff1, count, 0, 0, 72, 0, 0, 0, table_at];
        let header = self.section(".gopclntab", bytemuck::bytes_of(&header));
        let names = self.put(&names);
        let table = self.put(bytemuck::cast_slice(&table));

        let mut module = [0; 38];
        module[..3].copy_from_slice(&[header, names, names_len]);
        module[13..15].copy_from_slice(&[table, table_len]);
        module[20..23].copy_from_slice(&[text, text + count * FUNCTION_LEN, text]);
        module[37] = BASE;
        self.types();
        let start = self.words(&module);
        self.sections.push((".noptrdata", start, 38 * 8));
    }

    fn name(&mut self, text: &str) -> u64 {
        self.put(&[vec![0], counted(text)].concat())
    }

    fn plain(&mut self, kind: Kind, size: u64, element: u64) -> u64 {
        let len = if matches!(kind, Kind::Array) { size } else { 0 };
        self.words(&[size, 0, (kind as u64) << 56, 0, 0, 0, element, 0, len])
    }

    /// A struct whose fields lie 64 bytes apart.
    fn record(&mut self, package: &str, name: &str, size: u64, fields: &[(&str, u64)]) -> u64 {
        let rows: Vec<_> = (0..)
            .zip(fields)
            .flat_map(|(index, &(name, of))| [self.name(name), of, index * 64])
            .collect();
        let (rows, count) = (self.words(&rows), fields.len() as u64);
        let (package, name) = (self.name(package), self.name(name) - BASE);
        let kind = (Kind::Struct as u64) << 56;
        self.words(&[size, 0, kind, 0, 0, name, package, rows, count])
    }

    fn pointer_to(&mut self, fields: &[(&str, u64)]) -> u64 {
        let record = self.record("", "", 256, fields);
        self.plain(Kind::Pointer, 8, record)
    }

    fn types(&mut self) {
        let int = self.plain(Kind::Int, 8, 0);
        let string = self.plain(Kind::String, 16, 0);
        let pointer = self.pointer_to(&[]);
        let m = self.pointer_to(&[("g0", pointer), ("curg", pointer)]);
        let goid = self.plain(Kind::Uint64, 8, 0);
        let g = [("stack", int), ("m", m), ("goid", goid)];
        self.record("example.com/runtime", "*runtime.g", 256, &g[1..]);
        self.record("runtime", "*runtime.g", 256, &g);

        let any = self.plain(Kind::Interface, 16, 0);
        let set = self.record("", "", 80, &[("hash", int), ("data", any)]);
        let resource = self.pointer_to(&[("url", string), ("attrs", set)]);
        let provider = self.pointer_to(&[("mu", int), ("resource", resource)]);
        let tracer = self.pointer_to(&[("provider", provider)]);
        let value = self.record("", "", 80, &[("vtype", int), ("stringly", string)]);
        let attribute = self.record("", "", 144, &[("Key", string), ("Value", value)]);
        let context = [
            ("traceID", self.plain(Kind::Array, 16, 0)),
            ("spanID", self.plain(Kind::Array, 8, 0)),
            ("traceFlags", self.plain(Kind::Uint8, 1, 0)),
            ("remote", self.plain(Kind::Bool, 1, 0)),
        ];
        let context = self.record("", "", 200, &context);
        let span = [
            ("parent", context),
            ("spanKind", int),
            ("name", string),
            ("spanContext", context),
            ("attributes", self.plain(Kind::Slice, 24, attribute)),
            ("tracer", tracer),
        ];
        let package = "go.opentelemetry.io/otel/sdk/trace";
        self.record(package, "*trace.recordingSpan", 512, &span);
    }

    fn finish(mut self) -> Vec<u8> {
        let relocations = std::mem::take(&mut self.relocations);
        self.section(".rela.dyn", bytemuck::cast_slice(&relocations));
        let (mut names, mut headers) = (vec![0], vec![]);
        let row = |name: usize, start, len| [name as u64, 0, start, start - BASE, len, 0, 0, 0];
        for (name, start, len) in &self.sections {
            headers.push(row(names.len(), *start, *len));
            names.extend([name.as_bytes(), b"\0"].concat());
        }
        let last = headers.len() as u64;
        headers.push(row(0, self.put(&names), names.len() as u64));
        let sections = self.put(bytemuck::cast_slice(&headers)) - BASE;

        let identity = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
        let machine = u64::from(elf::EM_X86_64) << 16;
        let counts = 1 | (last + 1) << 32 | last << 48;
        let header = [identity, 0, machine, 0, 64, sections, 0, counts];
        let loaded = u64::from(elf::PT_LOAD) | u64::from(elf::PF_X) << 32;
        let segment = [loaded, 0, BASE, BASE, sections, sections, 0];
        let headers = [&header[..], &segment].concat();
        self.file[..HEADERS_LEN].copy_from_slice(bytemuck::cast_slice(&headers));
        self.file
    }
}

fn counted(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}
