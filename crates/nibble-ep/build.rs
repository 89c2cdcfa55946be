fn main() {
    // ONNX Runtime unloads a plugin when it is unregistered, even while sessions and tensors still point into it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
