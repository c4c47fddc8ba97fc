# Writes OUTPUT, a C++ file whose FUNCTION returns the names and text of the files that match GLOB.
file(GLOB files ${GLOB})
set(entries "")
foreach(file ${files})
  get_filename_component(name ${file} NAME)
  file(READ ${file} text)
  string(APPEND entries "      {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"support/embedded.h\"

namespace tinyfuse {
std::span<const EmbeddedFile> ${FUNCTION}() {
  static const EmbeddedFile files[] = {
${entries}  };
  return files;
}
}  // namespace tinyfuse
")
