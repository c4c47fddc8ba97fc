# Writes OUTPUT, a C++ file whose FUNCTION returns the text of FILES, each named by its path from BASE.
set(entries "")
foreach(file ${FILES})
  file(RELATIVE_PATH name ${BASE} ${file})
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
