fn main() {
    // Otherwise each small buffer is zeroed by a call that writes a byte at a time. Copies need an order only when
    // they read packets.
    println!("cargo:rustc-link-arg-bins=--disable-expand-memcpy-in-order");
}
